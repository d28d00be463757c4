// The parameters and results of the host's own statements.
#pragma once

#include "base/buffer.h"

#include <stdint.h>

typedef struct {
    enum { PG_AS_NULL, PG_AS_TEXT, PG_AS_BINARY, PG_AS_INTEGER } form;
    union {
        bytes content; // borrowed until the statement is queued
        int64_t integer;
    };
} pg_value;

#define PG_NULL ((pg_value){.form = PG_AS_NULL})
// A C string that the server parses, as any type. NULL is NULL.
#define PG_TEXT(text) ((pg_value){PG_AS_TEXT, .content = {(text), 0}})
// For a bytea, a text or a pg_array. An absent string is NULL.
#define PG_BYTES(b) ((pg_value){PG_AS_BINARY, .content = (b)})
// For any numeric type, and 0 or 1 for a boolean.
#define PG_INTEGER(n) ((pg_value){PG_AS_INTEGER, .integer = (n)})

typedef struct {
    const pg_value *items;
    int count;
} pg_values;

#define PG_NO_VALUES ((pg_values){NULL, 0})
#define PG_VALUES(...)                                                                             \
    ((pg_values){(const pg_value[]){__VA_ARGS__},                                                  \
                 sizeof((const pg_value[]){__VA_ARGS__}) / sizeof(pg_value)})

// The server's numbers for its types.
typedef enum {
    PG_BOOL = 16,
    PG_BYTEA = 17,
    PG_INT8 = 20,
    PG_INT2 = 21,
    PG_INT4 = 23,
    PG_TEXT_TYPE = 25,
    PG_OID = 26,
    PG_JSON = 114,
    PG_FLOAT4 = 700,
    PG_FLOAT8 = 701,
    PG_DATE = 1082,
    PG_TIME = 1083,
    PG_TIMESTAMP = 1114,
    PG_TIMESTAMPTZ = 1184,
    PG_INTERVAL = 1186,
    PG_TIMETZ = 1266,
    PG_NUMERIC = 1700,
    PG_JSONB = 3802,
} pg_type;

// An array parameter, built in a buffer and passed with PG_BYTES. The SQL must cast it to an array
// of exactly that type, as in unnest($1::int8[]). Starting empties the buffer.
void pg_array_start(buffer *array, pg_type element);
// For PG_BYTEA and PG_TEXT_TYPE. An absent string is NULL.
void pg_array_add(buffer *array, bytes element);
// For PG_INT8, PG_INT4, PG_INT2 and PG_BOOL.
void pg_array_add_integer(buffer *array, int64_t element);

// A statement's result. Its values are in the server's binary form.
typedef struct pg_result pg_rows;

int pg_row_count(const pg_rows *rows);
// How many rows it inserted, updated or deleted.
int64_t pg_changes(const pg_rows *rows);
// A text, json or bytea, followed by a NUL. Absent for NULL.
bytes pg_bytes(const pg_rows *rows, int row, int column);
// An integer of any size, or a boolean. 0 for NULL.
int64_t pg_integer(const pg_rows *rows, int row, int column);
// Accepts NULL.
void pg_rows_free(pg_rows *rows);
