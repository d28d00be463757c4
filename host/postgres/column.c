#include "postgres/conversion.h"

#include "base/decimal.h"

#include <math.h>

static int hex_value(char digit) {
    return digit <= '9' ? digit - '0' : digit - 'a' + 10;
}

static bool read_bytea(char *text, size_t length, cell *out) {
    if (!bytes_start_with((bytes){text, length}, BYTES("\\x")))
        return false;
    out->text.len = length / 2 - 1;
    for (size_t i = 0; i < out->text.len; i++)
        text[i] = (char)(hex_value(text[2 * i + 2]) << 4 | hex_value(text[2 * i + 3]));
    return true;
}

static bool read_float(bytes text, double *real) {
    if (decimal_read_double(text, real))
        return true;
    *real = text.ptr[0] == 'N' ? NAN : text.ptr[0] == '-' ? -INFINITY : INFINITY;
    return text.ptr[text.len - 1] > '9';
}

// "2024-05-01 12:00:00+00" becomes "2024-05-01T12:00:00Z". What ISO 8601 cannot spell stays.
static void read_time(char *text, size_t length, cell *out) {
    char *space = memchr(text, ' ', length);
    if (!space || text[length - 1] > '9')
        return;
    *space = 'T';
    if (memcmp(text + length - 3, "+00", 3) == 0) {
        text[length - 3] = 'Z';
        out->text.len -= 2;
    }
}

static bool read_scalar(uint32_t type, char *text, size_t length, cell *out) {
    bytes whole = {text, length};
    *out = (cell){CELL_TEXT, .text = whole};
    switch (type) {
    case PG_BOOL:
        *out = (cell){CELL_BOOLEAN, .integer = *text == 't'};
        return true;
    case PG_INT2:
    case PG_INT4:
    case PG_INT8:
    case PG_OID:
        out->type = CELL_INTEGER;
        return decimal_read_integer(whole, &out->integer);
    case PG_FLOAT4:
    case PG_FLOAT8:
        out->type = CELL_REAL;
        return read_float(whole, &out->real);
    case PG_BYTEA:
        return read_bytea(text, length, out);
    case PG_TIMESTAMP:
    case PG_TIMESTAMPTZ:
        read_time(text, length, out);
        return true;
    default:
        return true;
    }
}

// Returns where the element ends.
static char *read_element(uint32_t type, char *at, cell *out) {
    char *start = at, *end = at;
    if (*at == '"') {
        for (at++; *at && *at != '"'; *end++ = *at++)
            at += *at == '\\';
        at++;
    } else {
        end = at += strcspn(at, ",}");
        out->type = CELL_NULL;
        if (bytes_equal((bytes){start, (size_t)(end - start)}, BYTES("NULL")))
            return at;
    }
    return read_scalar(type, start, (size_t)(end - start), out) ? at : NULL;
}

// Starts after an opening brace, and returns what follows the closing one.
// NOLINTNEXTLINE(misc-no-recursion): an array has at most six dimensions
static char *read_array(uint32_t type, char *at, buffer *list) {
    while (at && *at && *at != '}') {
        at += *at == ',';
        cell element;
        if (*at == '{') {
            size_t inner = cell_list_open(list, CELL_LIST);
            at = read_array(type, at + 1, list);
            cell_list_close(list, inner);
        } else if ((at = read_element(type, at, &element))) {
            cell_list_add(list, &element);
        }
    }
    return at && *at ? at + 1 : NULL;
}

bool pg_convert_column(statement *s, pg_column_type type, char *text, size_t length, buffer *room,
                       cell *out) {
    if (type.array && *text == '[')
        return statement_fail(s, ERROR_MISMATCH,
                              "an array that does not start at 1 is no Lua list: select a slice of "
                              "it, or cast it to text");
    room->len = 0;
    bool read = type.array ? read_array(type.base, text + 1, room) != NULL
                           : read_scalar(type.base, text, length, out);
    if (type.array)
        *out = (cell){CELL_LIST, .text = buffer_bytes(room)};
    return read ||
           statement_fail(s, ERROR_MISMATCH, "cannot read a value of the type %u", type.oid);
}
