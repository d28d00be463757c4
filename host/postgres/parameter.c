#include "postgres/conversion.h"

#include "base/decimal.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

static bool is_json(uint32_t type) {
    return type == PG_JSON || type == PG_JSONB;
}

static bool is_integer(uint32_t type) {
    return type == PG_INT2 || type == PG_INT4 || type == PG_INT8;
}

static bool is_float(uint32_t type) {
    return type == PG_FLOAT4 || type == PG_FLOAT8;
}

// The server would read 20240101 as a date, and true as four bytes.
static bool needs_string(uint32_t type) {
    return type == PG_DATE || type == PG_TIME || type == PG_TIMETZ || type == PG_TIMESTAMP ||
           type == PG_TIMESTAMPTZ || type == PG_INTERVAL || type == PG_BYTEA;
}

table_form pg_table_form(pg_column_type type) {
    if (type.array)
        return is_json(type.base) ? TABLE_AS_JSON_LIST : TABLE_AS_LIST;
    return is_json(type.base) ? TABLE_AS_JSON : TABLE_REFUSED;
}

// Whether it is what the server will print for it, which is never midway between two reals.
static bool fits_float4(double number) {
    float narrow = (float)number;
    double beyond = 2 * number - narrow;
    if (narrow != number && (float)beyond == beyond)
        return false;
    char text[DECIMAL_SIZE];
    for (int digits = FLT_DIG; digits <= FLT_DECIMAL_DIG; digits++) {
        snprintf(text, sizeof text, "%.*g", digits, narrow);
        if (strtof(text, NULL) == narrow)
            break;
    }
    return strtod(text, NULL) == number;
}

static bool refuse_float4(statement *s) {
    return statement_fail(s, ERROR_MISMATCH,
                          "a real holds about 6 digits, and would round this number: use double "
                          "precision, or cast the parameter to that to have it rounded");
}

static bool write_integer(statement *s, uint32_t type, int64_t integer, buffer *room) {
    if (is_float(type) && ((double)integer >= 0x1p63 || (int64_t)(double)integer != integer))
        return statement_fail(s, ERROR_MISMATCH, "a float would round %" PRId64, integer);
    if (type == PG_FLOAT4 && !fits_float4((double)integer))
        return refuse_float4(s);
    char digits[DECIMAL_SIZE];
    if (integer < 0)
        buffer_put(room, '-');
    buffer_append(
        room, decimal_write_digits(integer < 0 ? -(uint64_t)integer : (uint64_t)integer, digits));
    return true;
}

static bool write_real(statement *s, uint32_t type, double real, buffer *room) {
    char digits[DECIMAL_SIZE];
    if (is_integer(type) && real == 0)
        return write_integer(s, type, 0, room);
    bytes text = isfinite(real) ? decimal_write_double(real, digits)
                                : bytes_of(isnan(real) ? "NaN"
                                           : real > 0  ? "Infinity"
                                                       : "-Infinity");
    if (is_integer(type) || (!isfinite(real) && !is_float(type) && type != PG_NUMERIC))
        return statement_fail(s, ERROR_MISMATCH, "expected %s, got %.*s",
                              is_integer(type) ? "a whole number that fits" : "a finite number",
                              BYTES_QUOTE(text));
    if (type == PG_FLOAT4 && isfinite(real) && !fits_float4(real))
        return refuse_float4(s);
    buffer_append(room, text);
    return true;
}

// Whether a time of day is followed by an offset other than zero.
static bool has_offset(bytes text) {
    const char *at = memchr(text.ptr, ':', text.len), *end = text.ptr + text.len;
    bool signed_part = false;
    for (; at && at < end; at++) {
        if (signed_part && *at >= '1' && *at <= '9')
            return true;
        signed_part |= *at == '+' || *at == '-';
    }
    return false;
}

static bool check_string(statement *s, uint32_t type, bytes text) {
    if (memchr(text.ptr, 0, text.len))
        return statement_fail(s, ERROR_MISMATCH, "only a bytea can hold a NUL byte");
    if ((type == PG_TIMESTAMP || type == PG_TIME) && has_offset(text))
        return statement_fail(s, ERROR_MISMATCH,
                              "a type without a time zone would drop the offset of %.*s: use "
                              "timestamptz",
                              BYTES_QUOTE(text));
    if (type == PG_DATE && memchr(text.ptr, ':', text.len))
        return statement_fail(
            s, ERROR_MISMATCH,
            "a date would drop the time of %.*s: cast the parameter to timestamptz",
            BYTES_QUOTE(text));
    return true;
}

// Anything but a string.
static bool write_scalar(statement *s, uint32_t type, const cell *from, buffer *room) {
    if (needs_string(type))
        return statement_fail(s, ERROR_MISMATCH, "expected a string, got a %s%s",
                              from->type == CELL_BOOLEAN ? "boolean" : "number",
                              type == PG_BYTEA ? ""
                                               : "; times are ISO 8601 text, or to_timestamp(?)");
    if (from->type == CELL_REAL)
        return write_real(s, type, from->real, room);
    if (from->type == CELL_INTEGER || is_integer(type) || is_float(type) || type == PG_NUMERIC)
        return write_integer(s, type, from->integer, room);
    buffer_append(room, from->integer ? BYTES("true") : BYTES("false"));
    return true;
}

static bool write_element(statement *s, uint32_t type, bytes text, buffer *room) {
    if (type != PG_BYTEA && !check_string(s, type, text))
        return false;
    buffer_append(room, type == PG_BYTEA ? BYTES("\"\\\\x") : BYTES("\""));
    for (size_t i = 0; i < text.len; i++) {
        unsigned char byte = (unsigned char)text.ptr[i];
        if (type == PG_BYTEA) {
            buffer_put(room, "0123456789abcdef"[byte >> 4]);
            buffer_put(room, "0123456789abcdef"[byte & 15]);
            continue;
        }
        if (byte == '"' || byte == '\\')
            buffer_put(room, '\\');
        buffer_put(room, (char)byte);
    }
    buffer_put(room, '"');
    return true;
}

// How many lists deep its first element lies.
static int depth_of(const cell *c) {
    cell first = *c;
    int depth = 0;
    for (bytes list; first.type == CELL_LIST; depth++)
        if (list = first.text, !cell_list_next(&list, &first))
            return depth + 1;
    return depth;
}

// Before version 17 the server reshapes some uneven arrays, and drops empty dimensions.
// NOLINTNEXTLINE(misc-no-recursion): lists are at most LIST_DEPTH deep
static bool write_array(statement *s, uint32_t type, bytes list, int depth, buffer *room) {
    buffer_put(room, '{');
    cell element;
    for (bool first = true; cell_list_next(&list, &element); first = false) {
        if (!first)
            buffer_put(room, ',');
        bool nested = element.type == CELL_LIST;
        if (nested != (depth > 1) || (nested && !element.text.len))
            return statement_fail(s, ERROR_MISMATCH,
                                  "an array's inner lists must be alike in shape, and not empty");
        if (element.type == CELL_NULL)
            buffer_append(room, BYTES("NULL"));
        else if (!(nested                      ? write_array(s, type, element.text, depth - 1, room)
                   : element.type == CELL_TEXT ? write_element(s, type, element.text, room)
                                               : write_scalar(s, type, &element, room)))
            return false;
    }
    buffer_put(room, '}');
    return true;
}

bool pg_convert_parameter(statement *s, pg_column_type type, const cell *from, buffer *room,
                          pg_value *out) {
    size_t start = room->len;
    bool binary = type.base == PG_BYTEA && !type.array, written = true;
    if (from->type == CELL_LIST) {
        written = write_array(s, type.base, from->text, depth_of(from), room);
    } else if (from->type == CELL_TEXT) {
        written = binary || check_string(s, type.array ? PG_TEXT_TYPE : type.base, from->text);
        buffer_append(room, from->text);
    } else if (from->type != CELL_NULL) {
        written = type.array ? statement_fail(s, ERROR_MISMATCH, "expected a list, for an array")
                             : write_scalar(s, type.base, from, room);
    }
    *out = (pg_value){from->type == CELL_NULL ? PG_AS_NULL
                      : binary                ? PG_AS_BINARY
                                              : PG_AS_TEXT,
                      .content.len = room->len - start};
    buffer_put(room, 0);
    return written;
}
