// Splits a selector into tokens.
#pragma once

#include "base/fault.h"
#include "message/message.h"

#define LEXER_QUOTES_ADVICE "strings take single quotes"

typedef enum {
    TOKEN_END,
    TOKEN_ERROR,
    TOKEN_IDENTIFIER,
    TOKEN_QUOTED_IDENTIFIER,
    TOKEN_STRING,
    TOKEN_NUMBER,
    // From here on each has one spelling. A longer symbol comes before its prefix.
    TOKEN_NOT_EQUAL,
    TOKEN_LESS_EQUAL,
    TOKEN_GREATER_EQUAL,
    TOKEN_EQUAL,
    TOKEN_LESS,
    TOKEN_GREATER,
    TOKEN_PLUS,
    TOKEN_MINUS,
    TOKEN_TIMES,
    TOKEN_DIVIDE,
    TOKEN_OPEN,
    TOKEN_CLOSE,
    TOKEN_COMMA,
    TOKEN_AND,
    TOKEN_OR,
    TOKEN_NOT,
    TOKEN_BETWEEN,
    TOKEN_LIKE,
    TOKEN_ESCAPE,
    TOKEN_IN,
    TOKEN_IS,
    TOKEN_NULL,
    TOKEN_TRUE,
    TOKEN_FALSE,
    TOKEN_COUNT,
} token_kind;

typedef struct {
    token_kind kind;
    bytes text;       // as written, with any quotes
    value number;     // of a TOKEN_NUMBER
    bool needs_minus; // it is 2^63, which only exists negated
    const char *error;
} token;

// Takes the next token off the front of `rest`, which must be followed by a NUL.
token lexer_next(bytes *rest);
