// Runs one of a listener's statements: Lua values in as parameters, and Lua values out.
#pragma once

#include "store/sql.h"

#include <lua.h>

typedef enum {
    SHAPE_CHANGES, // the number of rows changed, and the last rowid
    SHAPE_ROWS,    // a list of tables, by column name
    SHAPE_ROW,     // the first of those, or nil
    SHAPE_VALUE,   // its first column, or nil
} statement_shape;

// The SQL is the string at `at`, and its parameters are the rest of the stack. Returns how many
// results it pushed, or -1. Only the allocator and finalizers can make it raise, and the caller
// must then call sql_finish.
int statement_run(lua_State *L, sql *s, int at, statement_shape shape, const atomic_bool *stop,
                  sql_error *error);
