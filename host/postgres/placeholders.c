#include "postgres/placeholders.h"

#include "base/decimal.h"
#include "postgres/lexer.h"

typedef struct {
    placeholders *out;
    bytes rest;
    sql_token previous;
    bool after_operand;
    ARRAY(bool) subscripts; // for each open bracket, whether it is a subscript's
} rewriting;

// Whether a colon here belongs to the SQL, as in a[1:n] or json_object('a':b).
static bool colon_separates(const rewriting *r) {
    bool in_subscript = r->subscripts.count && r->subscripts.items[r->subscripts.count - 1];
    return r->previous.kind == SQL_STRING || (in_subscript && r->after_operand);
}

static uint64_t number_of_name(placeholders *out, bytes name) {
    size_t i = 0;
    while (i < out->names.count && !bytes_equal(out->names.items[i], name))
        i++;
    if (i == out->names.count)
        ARRAY_PUSH(out->names, name);
    return i + 1;
}

// If the token starts a placeholder, takes the rest of that.
static bool take_placeholder(rewriting *r, sql_token token, uint64_t *number) {
    if (!sql_is(token, "? $ :"))
        return false;
    sql_token next = sql_peek(r->rest);
    bool touches = next.text.ptr == r->rest.ptr;
    if (touches && next.kind == SQL_NUMBER && !sql_is(token, ":")) {
        if (!decimal_read_digits(sql_next(&r->rest).text, number))
            *number = 0;
    } else if (touches && next.kind == SQL_WORD && sql_is(token, ":") && !colon_separates(r)) {
        *number = number_of_name(r->out, sql_next(&r->rest).text);
    } else if (sql_is(token, "?")) {
        *number = r->out->names.count + 1;
    } else {
        return false;
    }
    return true;
}

static void pass(rewriting *r, sql_token token) {
    buffer_append(&r->out->sql, sql_is(token, "??") ? BYTES("?") : token.text);
    if (sql_is(token, "( ["))
        ARRAY_PUSH(r->subscripts,
                   sql_is(token, "[") && r->after_operand && !sql_is(r->previous, "array"));
    else if (sql_is(token, ") ]") && r->subscripts.count)
        r->subscripts.count--;
    r->after_operand = token.kind == SQL_SIGN
                           ? sql_is(token, ") ]")
                           : !sql_is(token, "case when then else and or not like ilike between");
}

bool placeholders_rewrite(bytes text, placeholders *out) {
    rewriting r = {out, .rest = text};
    bool in_range = true;
    while (in_range && r.rest.len) {
        const char *space = r.rest.ptr;
        sql_token token = sql_next(&r.rest);
        buffer_append(&out->sql, (bytes){space, (size_t)(token.text.ptr - space)});
        uint64_t number;
        if (!take_placeholder(&r, token, &number)) {
            pass(&r, token);
        } else if ((in_range = number > 0 && number <= PG_MOST_PARAMETERS)) {
            while (out->names.count < number)
                ARRAY_PUSH(out->names, NO_BYTES);
            // It must not run into a word on either side.
            buffer_printf(&out->sql, "%s$%d%s", r.previous.kind == SQL_WORD ? " " : "", (int)number,
                          r.rest.len && sql_is_name_byte(*r.rest.ptr) ? " " : "");
            r.after_operand = true;
        }
        r.previous = token;
    }
    free(r.subscripts.items);
    return in_range;
}

void placeholders_free(placeholders *out) {
    buffer_free(&out->sql);
    free(out->names.items);
}
