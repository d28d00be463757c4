// A compiled selector. A chain of one operator is one node with many operands, so the tree is only
// as deep as the text is nested.
#pragma once

#include "message/header.h"
#include "selector/lexer.h"
#include "selector/selector.h"

#include <uthash.h>

typedef enum {
    NODE_LITERAL,
    NODE_PROPERTY,
    NODE_FIELD,
    NODE_HEADER,
    NODE_ARITHMETIC, // its operands, folded from the left; a sign is a product with 1 or -1
    // The rest are conditions.
    NODE_AND,
    NODE_OR,
    NODE_NOT,
    NODE_COMPARE,
    NODE_BETWEEN, // the value, the lower bound and the upper
    NODE_IN,
    NODE_LIKE,
    NODE_IS_NULL,
} node_kind;

// A member of a set of strings.
typedef struct {
    bytes text;
    size_t index; // in order of first appearance
    UT_hash_handle hh;
} set_member;

typedef struct node {
    node_kind kind;
    token_kind joined_by; // in a chain or a comparison: the operator before this operand
    bool negated;         // NOT BETWEEN, NOT IN, NOT LIKE, IS NOT NULL
    bool quoted;          // a name in double quotes, and not in parentheses
    bool hyphenated;      // a difference that is written like one name, as in order-id
    struct node *operands, *next;
    union {
        value literal;
        const set_member *property;
        field field;
        header_id header;
        set_member *choices; // of NODE_IN
        bytes pattern;       // of NODE_LIKE
    };
    const char *place; // in the source
    struct node *allocated_before;
} node;

struct selector {
    node *root; // NULL selects everything
    set_member *properties;
    size_t property_uses;
    node *last_allocated;
    char text[]; // a copy of the source, in which strings and patterns are rewritten
};
