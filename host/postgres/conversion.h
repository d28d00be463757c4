// Listeners' values to and from PostgreSQL's text. What would change on the way is refused.
#pragma once

#include "postgres/value.h"
#include "transaction/statement.h"

// A parameter's or a column's type, with domains seen through.
typedef struct {
    uint32_t oid;  // as the server describes it
    uint32_t base; // its own, or its elements'
    bool array;
} pg_column_type;

// How a Lua table is to be given for it.
table_form pg_table_form(pg_column_type type);
// Appends the parameter to `room`, with a NUL, and sets `out`'s form and length.
bool pg_convert_parameter(statement *s, pg_column_type type, const cell *from, buffer *room,
                          pg_value *out);
// The cell borrows from `text`, which it overwrites, or from `room`, which is its own.
bool pg_convert_column(statement *s, pg_column_type type, char *text, size_t length, buffer *room,
                       cell *out);
