#include "selector/tree.h"

#include "base/decimal.h"
#include "base/memory.h"
#include "selector/like.h"

#include <strings.h>
#include <xxhash.h>

// A selector that names properties more often than this looks them all up in one pass.
#define FEW_USES 8
// Longer text is no number, which bounds the work of a selector that asks again and again.
#define NUMBER_TEXT_MAX 400

// In this order, AND is the least of its operands and OR the greatest.
typedef enum { NO, UNKNOWN, YES } truth;

typedef struct {
    const message *m;
    unsigned delivery_count;
    bool redelivered;
    const value *properties; // by index, or NULL to look each one up
    char id[MESSAGE_ID_SIZE];
} subject;

static const value null = {.type = VALUE_NULL};

static truth truth_of(bool holds) {
    return holds ? YES : NO;
}

static value integer_value(int64_t integer) {
    return (value){VALUE_INTEGER, .integer = integer};
}

static value string_value(bytes text) {
    return text.ptr ? (value){VALUE_STRING, .text = text} : null;
}

static value boolean_value(bool boolean) {
    return (value){VALUE_BOOLEAN, .boolean = boolean};
}

static bool is_string(value v) {
    return v.type == VALUE_TEXT || v.type == VALUE_STRING;
}

static double real_of(value number) {
    return number.type == VALUE_INTEGER ? (double)number.integer : number.real;
}

// These two say whether the value has the type, and convert header text that spells one.
static bool as_number(value *v) {
    if (v->type != VALUE_TEXT)
        return v->type == VALUE_INTEGER || v->type == VALUE_DOUBLE;
    bytes text = v->text;
    if (text.len > 1 && text.ptr[0] == '+' && text.ptr[1] != '-')
        text = bytes_after(text, 1);
    value number = {.type = VALUE_INTEGER};
    if (text.len > NUMBER_TEXT_MAX)
        return false;
    if (!decimal_read_integer(text, &number.integer)) {
        number.type = VALUE_DOUBLE;
        if (!decimal_read_double(text, &number.real))
            return false;
    }
    *v = number;
    return true;
}

static bool as_boolean(value *v) {
    if (v->type == VALUE_TEXT && (v->text.len == 4 || v->text.len == 5) &&
        strncasecmp(v->text.ptr, v->text.len == 4 ? "true" : "false", v->text.len) == 0)
        *v = boolean_value(v->text.len == 4);
    return v->type == VALUE_BOOLEAN;
}

static value read_header(subject *s, header_id id) {
    switch (id) {
    case HEADER_DELIVERY_COUNT:
        return integer_value(s->delivery_count);
    case HEADER_PERSISTENT:
        return string_value(s->m->persistent ? BYTES("PERSISTENT") : BYTES("NON_PERSISTENT"));
    case HEADER_DELIVERY_TIME:
        return integer_value(s->m->delivery_time_ms);
    case HEADER_EXPIRATION:
        return integer_value(s->m->expiration_ms);
    case HEADER_MESSAGE_ID:
        return string_value(message_id_text(s->m, s->id));
    case HEADER_PRIORITY:
        return integer_value(s->m->priority);
    case HEADER_REDELIVERED:
        return boolean_value(s->redelivered);
    default:
        return integer_value(s->m->timestamp_ms);
    }
}

// Integers stay exact for as long as they fit, and division is always real.
static value calculate(value a, token_kind sign, value b) {
    int64_t exact;
    if (a.type == VALUE_INTEGER && b.type == VALUE_INTEGER && sign != TOKEN_DIVIDE &&
        !(sign == TOKEN_PLUS    ? __builtin_add_overflow(a.integer, b.integer, &exact)
          : sign == TOKEN_MINUS ? __builtin_sub_overflow(a.integer, b.integer, &exact)
                                : __builtin_mul_overflow(a.integer, b.integer, &exact)))
        return integer_value(exact);
    double x = real_of(a), y = real_of(b);
    return (value){VALUE_DOUBLE, .real = sign == TOKEN_PLUS    ? x + y
                                         : sign == TOKEN_MINUS ? x - y
                                         : sign == TOKEN_TIMES ? x * y
                                                               : x / y};
}

static truth test(subject *s, const node *n);
static value compute(subject *s, const node *n);

static inline value evaluate(subject *s, const node *n) {
    if (n->kind == NODE_LITERAL)
        return n->literal;
    if (n->kind != NODE_PROPERTY)
        return compute(s, n);
    return s->properties ? s->properties[n->property->index]
                         : message_property(s->m, n->property->text);
}

// Arithmetic on a missing property is unknown. On any other non-number it is `unfit`, with which
// every comparison is false.
static const value unfit = {VALUE_STRING, .text = {NULL, 0}};

static value fold(subject *s, const node *operands) {
    value result = null;
    bool fit = true;
    for (const node *n = operands; n; n = n->next) {
        value operand = evaluate(s, n);
        if (operand.type == VALUE_NULL)
            return null;
        fit = fit && as_number(&operand);
        if (fit)
            result = n == operands ? operand : calculate(result, n->joined_by, operand);
    }
    return fit ? result : unfit;
}

static value compute(subject *s, const node *n) {
    if (n->kind == NODE_FIELD)
        return string_value(message_field(s->m, n->field));
    if (n->kind == NODE_HEADER)
        return read_header(s, n->header);
    if (n->kind == NODE_ARITHMETIC)
        return fold(s, n->operands);
    truth result = test(s, n);
    return result == UNKNOWN ? null : boolean_value(result == YES);
}

static bool compare_numbers(value a, token_kind comparison, value b) {
    bool exact = a.type == VALUE_INTEGER && b.type == VALUE_INTEGER;
    bool less = exact ? a.integer < b.integer : real_of(a) < real_of(b);
    bool greater = exact ? a.integer > b.integer : real_of(a) > real_of(b);
    bool equal = exact ? a.integer == b.integer : real_of(a) == real_of(b);
    switch (comparison) {
    case TOKEN_EQUAL:
        return equal;
    case TOKEN_NOT_EQUAL:
        return !equal;
    case TOKEN_LESS:
        return less;
    case TOKEN_LESS_EQUAL:
        return less || equal;
    case TOKEN_GREATER:
        return greater;
    default:
        return greater || equal;
    }
}

// Between unlike types every comparison is false, <> included.
static inline truth compare(value a, token_kind comparison, value b) {
    if (a.type == VALUE_NULL || b.type == VALUE_NULL)
        return UNKNOWN;
    if (comparison == TOKEN_EQUAL || comparison == TOKEN_NOT_EQUAL) {
        bool wanted = comparison == TOKEN_EQUAL;
        if (is_string(a) && is_string(b))
            return truth_of(a.text.ptr && b.text.ptr && bytes_equal(a.text, b.text) == wanted);
        if (a.type == VALUE_BOOLEAN || b.type == VALUE_BOOLEAN)
            return truth_of(as_boolean(&a) && as_boolean(&b) && (a.boolean == b.boolean) == wanted);
    }
    return truth_of(as_number(&a) && as_number(&b) && compare_numbers(a, comparison, b));
}

static truth test_between(subject *s, const node *n) {
    const node *lower = n->operands->next;
    value v = evaluate(s, n->operands);
    truth a = compare(v, n->negated ? TOKEN_LESS : TOKEN_GREATER_EQUAL, evaluate(s, lower));
    truth b = compare(v, n->negated ? TOKEN_GREATER : TOKEN_LESS_EQUAL, evaluate(s, lower->next));
    return (a > b) == n->negated ? a : b;
}

static truth test_in(subject *s, const node *n) {
    value v = evaluate(s, n->operands);
    if (!is_string(v))
        return UNKNOWN;
    const set_member *found;
    HASH_FIND(hh, n->choices, v.text.ptr, v.text.len, found);
    return truth_of((found != NULL) != n->negated);
}

static truth test_like(subject *s, const node *n) {
    value v = evaluate(s, n->operands);
    if (v.type == VALUE_NULL)
        return UNKNOWN;
    return truth_of((is_string(v) && like_matches(n->pattern, v.text)) != n->negated);
}

static truth test_chain(subject *s, const node *operands, truth decisive) {
    truth result = YES - decisive;
    for (const node *n = operands; n && result != decisive; n = n->next) {
        truth one = test(s, n);
        if (one != YES - decisive)
            result = one;
    }
    return result;
}

static truth test(subject *s, const node *n) {
    switch (n->kind) {
    case NODE_COMPARE: {
        const node *right = n->operands->next;
        return compare(evaluate(s, n->operands), right->joined_by, evaluate(s, right));
    }
    case NODE_AND:
        return test_chain(s, n->operands, NO);
    case NODE_OR:
        return test_chain(s, n->operands, YES);
    case NODE_NOT:
        return YES - test(s, n->operands);
    case NODE_BETWEEN:
        return test_between(s, n);
    case NODE_IN:
        return test_in(s, n);
    case NODE_LIKE:
        return test_like(s, n);
    case NODE_IS_NULL:
        return truth_of((evaluate(s, n->operands).type == VALUE_NULL) != n->negated);
    default: {
        value v = evaluate(s, n);
        return as_boolean(&v) ? truth_of(v.boolean) : UNKNOWN;
    }
    }
}

static value *read_properties(const selector *s, const message *m) {
    value *properties = memory_zeroed(HASH_COUNT(s->properties) * sizeof *properties);
    bytes name;
    value v;
    for (size_t cursor = 0; message_next_property(m, &cursor, &name, &v);) {
        const set_member *found;
        HASH_FIND(hh, s->properties, name.ptr, name.len, found);
        if (found && properties[found->index].type == VALUE_NULL)
            properties[found->index] = v;
    }
    return properties;
}

bool selector_matches(const selector *s, const message *m, unsigned delivery_count) {
    return selector_matches_delivery(s, m, delivery_count, delivery_count > 1);
}

bool selector_matches_delivery(const selector *s, const message *m, unsigned delivery_count,
                               bool redelivered) {
    if (!s->root)
        return true;
    value *properties = s->property_uses > FEW_USES ? read_properties(s, m) : NULL;
    subject of = {m, delivery_count, redelivered, properties, ""};
    bool matches = test(&of, s->root) == YES;
    if (properties)
        free(properties);
    return matches;
}

static uint64_t text_key(bytes text) {
    return XXH3_64bits(text.ptr, text.len);
}

// Numbers that compare equal are equal as doubles. Adding zero takes the sign off a negative zero.
static uint64_t number_key(value v) {
    double real = (v.type == VALUE_INTEGER ? (double)v.integer : v.real) + 0.0;
    return XXH3_64bits(&real, sizeof real);
}

static bool find_required(const node *n, bytes *name, uint64_t *key) {
    if (n->kind == NODE_AND) {
        for (n = n->operands; n; n = n->next)
            if (find_required(n, name, key))
                return true;
        return false;
    }
    if (n->kind != NODE_COMPARE || n->operands->next->joined_by != TOKEN_EQUAL)
        return false;
    const node *left = n->operands, *right = left->next;
    const node *property = left->kind == NODE_PROPERTY ? left : right;
    const node *other = property == left ? right : left;
    if (property->kind != NODE_PROPERTY || other->kind != NODE_LITERAL)
        return false;
    value literal = other->literal;
    if (!is_string(literal) && !as_number(&literal))
        return false;
    *name = property->property->text;
    *key = is_string(literal) ? text_key(literal.text) : number_key(literal);
    return true;
}

bool selector_requires(const selector *s, bytes *name, uint64_t *key) {
    return s->root && find_required(s->root, name, key);
}

size_t selector_keys(value v, uint64_t keys[2]) {
    size_t count = 0;
    if (is_string(v))
        keys[count++] = text_key(v.text);
    if (as_number(&v))
        keys[count++] = number_key(v);
    return count == 2 && keys[0] == keys[1] ? 1 : count;
}
