// Recursive descent over this grammar. After the first error every token reads as the end, so the
// descent unwinds with no check at each step.
//
//   or         and { OR and }
//   and        not { AND not }
//   not        NOT not | predicate
//   predicate  sum [ comparison sum | IS [NOT] NULL | [NOT] ( BETWEEN sum AND sum
//                  | IN ( string {, string} ) | LIKE string [ESCAPE string] ) ]
//   sum        product { (+ | -) product }
//   product    signed { (* | /) signed }
//   signed     (+ | -) signed | ( or ) | identifier | literal
#include "selector/tree.h"

#include "base/limit.h"
#include "base/memory.h"
#include "base/position.h"
#include "base/utf8.h"
#include "selector/like.h"

#include <stdio.h>

typedef struct {
    selector *s;
    bytes source; // the caller's text, in which errors are located, as nothing rewrites it
    bytes rest;   // of the selector's copy
    token current;
    size_t depth;
    bool failed;
    bool lenient; // it lets pass what is well formed, and only sure to be a mistake
    fault *f;
} parser;

// What is known of an expression before any message is.
typedef enum { TYPE_ANY, TYPE_BOOLEAN, TYPE_NUMBER, TYPE_STRING } static_type;

static void fail(parser *p, const char *place, const char *why) {
    if (p->failed)
        return;
    size_t line, column;
    position_find(p->source, place - p->s->text, &line, &column);
    char lines[32] = "";
    if (line > 1)
        snprintf(lines, sizeof lines, "line %zu, ", line);
    fault_set(p->f, p->depth > limits.nesting ? FAULT_TOO_LARGE : FAULT_INVALID,
              "invalid selector at %scolumn %zu: %s", lines, column, why);
    p->failed = true;
    p->current.kind = TOKEN_END;
}

static void fail_expecting(parser *p, const char *expected) {
    bytes found = p->current.kind == TOKEN_END ? BYTES("the end") : utf8_cut(p->current.text, 40);
    char why[200];
    snprintf(why, sizeof why, "expected %s, found %.*s", expected, (int)found.len, found.ptr);
    fail(p, p->current.text.ptr, why);
}

static void advance(parser *p) {
    if (p->failed)
        return;
    p->current = lexer_next(&p->rest);
    if (p->current.kind == TOKEN_ERROR)
        fail(p, p->current.text.ptr, p->current.error);
}

static bool accept(parser *p, token_kind kind) {
    bool found = p->current.kind == kind;
    if (found)
        advance(p);
    return found;
}

static void expect(parser *p, token_kind kind, const char *expected) {
    if (!accept(p, kind))
        fail_expecting(p, expected);
}

static node *new_node(parser *p, node_kind kind, const char *place, node *operands) {
    node *n = NEW(node);
    *n = (node){kind, .operands = operands, .place = place,
                .allocated_before = p->s->last_allocated};
    return p->s->last_allocated = n;
}

static node *new_literal(parser *p, const char *place, value literal) {
    node *n = new_node(p, NODE_LITERAL, place, NULL);
    n->literal = literal;
    return n;
}

static const set_member *set_add(set_member **set, bytes text) {
    set_member *member;
    HASH_FIND(hh, *set, text.ptr, text.len, member);
    if (!member) {
        member = NEW(set_member);
        member->text = text;
        member->index = HASH_COUNT(*set);
        HASH_ADD_KEYPTR(hh, *set, text.ptr, text.len, member);
    }
    return member;
}

static void set_free(set_member *set) {
    set_member *member = set;
    HASH_CLEAR(hh, set);
    for (set_member *next; member; member = next) {
        next = member->hh.next;
        free(member);
    }
}

static static_type type_of(const node *n) {
    if (n->kind != NODE_LITERAL)
        return n->kind >= NODE_AND          ? TYPE_BOOLEAN
               : n->kind == NODE_ARITHMETIC ? TYPE_NUMBER
                                            : TYPE_ANY;
    if (n->literal.type == VALUE_STRING)
        return TYPE_STRING;
    return n->literal.type == VALUE_BOOLEAN ? TYPE_BOOLEAN : TYPE_NUMBER;
}

static node *require(parser *p, node *n, static_type wanted) {
    static const char *const names[] = {"", "a condition", "a number", "a string"};
    if (type_of(n) != TYPE_ANY && type_of(n) != wanted) {
        char why[64];
        snprintf(why, sizeof why, "expected %s, found %s", names[wanted], names[type_of(n)]);
        fail(p, n->place, why);
    }
    return n;
}

// Takes a token in quotes, and undoubles those inside where it lies.
static bytes parse_quoted(parser *p) {
    bytes quoted = p->current.text;
    char *out = (char *)quoted.ptr, quote = *out;
    size_t length = 0;
    for (size_t i = 1; i < quoted.len - 1; i++) {
        out[length++] = quoted.ptr[i];
        i += quoted.ptr[i] == quote;
    }
    advance(p);
    return (bytes){out, length};
}

static bytes parse_string(parser *p) {
    if (p->current.kind == TOKEN_STRING)
        return parse_quoted(p);
    fail_expecting(p, "a string in single quotes");
    return (bytes){p->s->text, 0};
}

static node *new_identifier(parser *p, bytes name) {
    static const char *const of_artemis[][2] = {
        {"AMQAddress", "write JMSDestination, as in '/topic/a', in place of AMQAddress"},
        {"AMQDurable", "write JMSDeliveryMode = 'PERSISTENT' in place of AMQDurable"},
        {"AMQSize", "AMQSize is not supported: send the size as a property"},
    };
    for (size_t i = 0; i < COUNT_OF(of_artemis) && !p->lenient; i++)
        if (bytes_equal(name, bytes_of(of_artemis[i][0])))
            fail(p, name.ptr, of_artemis[i][1]);
    int id = header_find_in_selector(name);
    if (id != HEADER_NONE) {
        node *n = new_node(p, id < FIELD_COUNT ? NODE_FIELD : NODE_HEADER, name.ptr, NULL);
        if (n->kind == NODE_FIELD)
            n->field = id;
        else
            n->header = id;
        return n;
    }
    node *n = new_node(p, NODE_PROPERTY, name.ptr, NULL);
    n->property = set_add(&p->s->properties, name);
    p->s->property_uses++;
    return n;
}

// Skips the current token, and parses what it applies to one level deeper.
static node *parse_nested(parser *p, node *(*parse)(parser *)) {
    if (++p->depth > limits.nesting) {
        char why[64];
        snprintf(why, sizeof why, "nested deeper than the limit of %zu", limits.nesting);
        fail(p, p->current.text.ptr, why);
    }
    advance(p);
    node *n = parse(p);
    p->depth--;
    return n;
}

static node *parse_or(parser *p);
static node *parse_signed(parser *p);

static node *parse_sign(parser *p) {
    token sign = p->current;
    bytes ahead = p->rest;
    if (sign.kind == TOKEN_MINUS && lexer_next(&ahead).needs_minus) {
        advance(p);
        p->current.needs_minus = false;
        return parse_signed(p);
    }
    node *operand = require(p, parse_nested(p, parse_signed), TYPE_NUMBER);
    value factor = {VALUE_INTEGER, .integer = sign.kind == TOKEN_MINUS ? -1 : 1};
    operand->next = new_literal(p, sign.text.ptr, factor);
    operand->next->joined_by = TOKEN_TIMES;
    return new_node(p, NODE_ARITHMETIC, sign.text.ptr, operand);
}

static node *parse_signed(parser *p) {
    token t = p->current;
    switch (t.kind) {
    case TOKEN_PLUS:
    case TOKEN_MINUS:
        return parse_sign(p);
    case TOKEN_OPEN: {
        node *inner = parse_nested(p, parse_or);
        expect(p, TOKEN_CLOSE, "an operator or )");
        inner->quoted = false;
        return inner;
    }
    case TOKEN_IDENTIFIER:
        advance(p);
        return new_identifier(p, t.text);
    case TOKEN_QUOTED_IDENTIFIER: {
        node *n = new_identifier(p, parse_quoted(p));
        n->quoted = true;
        return n;
    }
    case TOKEN_STRING:
        return new_literal(p, t.text.ptr, (value){VALUE_STRING, .text = parse_string(p)});
    case TOKEN_TRUE:
    case TOKEN_FALSE:
        advance(p);
        return new_literal(p, t.text.ptr, (value){VALUE_BOOLEAN, .boolean = t.kind == TOKEN_TRUE});
    case TOKEN_NUMBER:
        if (t.needs_minus)
            fail(p, t.text.ptr, "the integer does not fit in 64 bits");
        advance(p);
        return new_literal(p, t.text.ptr, t.number);
    case TOKEN_NULL:
        fail(p, t.text.ptr, "NULL is not a value: write IS NULL or IS NOT NULL");
        break;
    default:
        fail_expecting(p, "a property name or a value");
    }
    return new_node(p, NODE_HEADER, t.text.ptr, NULL); // it stands in until the descent unwinds
}

// Operands that are joined by either of two operators.
static node *parse_chain(parser *p, node_kind kind, token_kind one, token_kind other,
                         node *(*parse_operand)(parser *)) {
    node *first = parse_operand(p);
    if (p->current.kind != one && p->current.kind != other)
        return first;
    static_type wanted = kind == NODE_ARITHMETIC ? TYPE_NUMBER : TYPE_BOOLEAN;
    node *last = require(p, first, wanted);
    for (token_kind joint; (joint = p->current.kind) == one || joint == other; last = last->next) {
        advance(p);
        last->next = require(p, parse_operand(p), wanted);
        last->next->joined_by = joint;
    }
    return new_node(p, kind, first->place, first);
}

static node *parse_product(parser *p) {
    return parse_chain(p, NODE_ARITHMETIC, TOKEN_TIMES, TOKEN_DIVIDE, parse_signed);
}

static node *parse_sum(parser *p) {
    bool hyphenated = p->current.kind == TOKEN_IDENTIFIER && p->rest.ptr[0] == '-';
    node *n = parse_chain(p, NODE_ARITHMETIC, TOKEN_PLUS, TOKEN_MINUS, parse_product);
    n->hyphenated |= hyphenated;
    return n;
}

static void refuse_hyphenated(parser *p, const node *n) {
    if (n->hyphenated && !p->lenient)
        fail(p, n->place, "a name with a hyphen takes double quotes, or it is a subtraction");
}

// Each of these mistakes is sound SQL, and would select nothing.
static void check_quoting(parser *p, const node *n, const node *other) {
    if (n->quoted && type_of(other) == TYPE_ANY && (!other->quoted || n == other->next))
        fail(p, n->place,
             LEXER_QUOTES_ADVICE "; to compare two properties, put quoted names in parentheses");
    if (type_of(other) == TYPE_STRING || type_of(other) == TYPE_BOOLEAN)
        refuse_hyphenated(p, n);
}

static node *parse_comparison(parser *p, node *left) {
    token_kind comparison = p->current.kind;
    advance(p);
    node *right = left->next = parse_sum(p);
    right->joined_by = comparison;
    if (comparison != TOKEN_EQUAL && comparison != TOKEN_NOT_EQUAL) {
        require(p, left, TYPE_NUMBER);
        require(p, right, TYPE_NUMBER);
    } else {
        check_quoting(p, left, right);
        check_quoting(p, right, left);
        // `TRUE = 0` can only be an attempt to name a property with a reserved word.
        if (left->kind == NODE_LITERAL && type_of(left) == TYPE_BOOLEAN)
            require(p, right, TYPE_BOOLEAN);
    }
    return new_node(p, NODE_COMPARE, left->place, left);
}

static node *parse_between(parser *p, node *subject) {
    require(p, subject, TYPE_NUMBER);
    subject->next = require(p, parse_sum(p), TYPE_NUMBER);
    expect(p, TOKEN_AND, "AND");
    subject->next->next = require(p, parse_sum(p), TYPE_NUMBER);
    return new_node(p, NODE_BETWEEN, subject->place, subject);
}

static node *new_test(parser *p, node_kind kind, node *subject) {
    refuse_hyphenated(p, subject);
    if (type_of(subject) != TYPE_ANY)
        fail(p, subject->place, "IN, LIKE and IS NULL must follow a property name");
    return new_node(p, kind, subject->place, subject);
}

static node *parse_in(parser *p, node *subject) {
    node *n = new_test(p, NODE_IN, subject);
    n->choices = NULL;
    expect(p, TOKEN_OPEN, "(");
    do {
        set_add(&n->choices, parse_string(p));
    } while (accept(p, TOKEN_COMMA));
    expect(p, TOKEN_CLOSE, "a comma or )");
    return n;
}

static node *parse_like(parser *p, node *subject) {
    node *n = new_test(p, NODE_LIKE, subject);
    bytes pattern = parse_string(p), escape = NO_BYTES;
    if (accept(p, TOKEN_ESCAPE)) {
        escape = parse_string(p);
        if (escape.len == 0 || utf8_length(escape) != escape.len)
            fail(p, escape.ptr, "ESCAPE takes exactly one character");
    }
    if (!p->failed)
        n->pattern = like_compile((char *)pattern.ptr, pattern.len, escape);
    return n;
}

static node *parse_predicate(parser *p) {
    node *n = parse_sum(p);
    if (p->current.kind >= TOKEN_NOT_EQUAL && p->current.kind <= TOKEN_GREATER)
        return parse_comparison(p, n);
    bool is = accept(p, TOKEN_IS);
    bool negated = accept(p, TOKEN_NOT);
    if (is) {
        expect(p, TOKEN_NULL, "NULL");
        n = new_test(p, NODE_IS_NULL, n);
    } else if (accept(p, TOKEN_BETWEEN)) {
        n = parse_between(p, n);
    } else if (accept(p, TOKEN_IN)) {
        n = parse_in(p, n);
    } else if (accept(p, TOKEN_LIKE)) {
        n = parse_like(p, n);
    } else if (negated) {
        fail_expecting(p, "BETWEEN, IN or LIKE");
    }
    n->negated |= negated;
    return n;
}

static node *parse_not(parser *p) {
    const char *place = p->current.text.ptr;
    if (p->current.kind != TOKEN_NOT)
        return parse_predicate(p);
    return new_node(p, NODE_NOT, place, require(p, parse_nested(p, parse_not), TYPE_BOOLEAN));
}

static node *parse_and(parser *p) {
    return parse_chain(p, NODE_AND, TOKEN_AND, TOKEN_AND, parse_not);
}

static node *parse_or(parser *p) {
    return parse_chain(p, NODE_OR, TOKEN_OR, TOKEN_OR, parse_and);
}

static selector *compile(bytes text, bool lenient, fault *f) {
    if (text.len > limits.selector_bytes) {
        fault_set(f, FAULT_TOO_LARGE, "the selector has %zu bytes, over the limit of %zu", text.len,
                  limits.selector_bytes);
        return NULL;
    }
    text = position_skip_bom(text.ptr ? text : BYTES(""));
    selector *s = memory_zeroed(sizeof *s + text.len + 1);
    memcpy(s->text, text.ptr, text.len);
    parser p = {s, text, {s->text, text.len}, .lenient = lenient, .f = f};
    advance(&p);
    if (p.current.kind != TOKEN_END) {
        s->root = parse_or(&p);
        if (p.current.kind != TOKEN_END)
            fail_expecting(&p, "an operator or the end");
        require(&p, s->root, TYPE_BOOLEAN);
    }
    if (!p.failed)
        return s;
    selector_free(s);
    return NULL;
}

selector *selector_compile(bytes text, fault *f) {
    return compile(text, false, f);
}

selector *selector_compile_stored(bytes text, fault *f) {
    return compile(text, true, f);
}

void selector_free(selector *s) {
    if (!s)
        return;
    for (node *n = s->last_allocated, *before; n; n = before) {
        before = n->allocated_before;
        if (n->kind == NODE_IN)
            set_free(n->choices);
        free(n);
    }
    set_free(s->properties);
    free(s);
}
