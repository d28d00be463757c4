// Runs one of a listener's statements: Lua values in as parameters, and Lua values out.
#pragma once

#include "base/decimal.h"
#include "transaction/transaction.h"

#include <lua.h>

// The SQL is the string at `at`, and its parameters are the rest of the stack. The caller sets the
// statement's shape, limits, last rowid and error. Returns how many results it pushed, or -1:
//   SHAPE_CHANGES  the number of rows changed, and the last rowid if the database has them
//   SHAPE_NOTHING  none
//   SHAPE_ROWS     a list of tables, by column name
//   SHAPE_ROW      the first of those, or nil
//   SHAPE_VALUE    its first column, or nil
// Only the allocator and finalizers can make it raise, which leaves the statement in progress.
int lua_statement_run(lua_State *L, int at, transaction *t, statement *s);

// The parts of that, for a caller that runs it or takes the rows itself.

typedef struct {
    statement statement;
    lua_State *L;
    int at;         // the SQL's place on the stack
    int first_name; // the columns' names follow it there, and then the list of rows
    int rows;
    char digits[DECIMAL_SIZE];
} lua_statement;

// Fills in `self`, ready to run.
void lua_statement_begin(lua_State *L, int at, lua_statement *self, const statement *s);
// After it has run: completes its results, and returns how many there are.
int lua_statement_finish(const lua_statement *self);
// Fails, with the statement's error, if a name is repeated.
bool lua_statement_push_names(lua_State *L, statement *s, const char *const *names, int count);
void lua_statement_push_cell(lua_State *L, const cell *c);
