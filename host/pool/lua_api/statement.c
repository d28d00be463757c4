#include "pool/lua_api/statement.h"

#include "modules/json.h"
#include "runtime/int64.h"
#include "runtime/runtime.h"
#include "store/sql_fence.h"

#include <math.h>

// Room for a row, a name, a value and what int64_push needs.
#define SPARE_SLOTS 8

static int bind_number(sqlite3_stmt *statement, int position, double number) {
    int64_t integer;
    if (int64_from_double(number, &integer))
        return sqlite3_bind_int64(statement, position, integer);
    // SQLite would store NULL for it.
    return isnan(number) ? SQLITE_MISMATCH : sqlite3_bind_double(statement, position, number);
}

static int bind_value(lua_State *L, int index, sqlite3_stmt *statement, int position,
                      sqlite3_destructor_type lifetime) {
    switch (lua_type(L, index)) {
    case LUA_TNUMBER:
        return bind_number(statement, position, lua_tonumber(L, index));
    case LUA_TSTRING: {
        size_t length;
        const char *text = lua_tolstring(L, index, &length);
        return sqlite3_bind_text64(statement, position, text, length, lifetime, SQLITE_UTF8);
    }
    case LUA_TBOOLEAN:
        return sqlite3_bind_int(statement, position, lua_toboolean(L, index));
    case LUA_TNIL:
        return sqlite3_bind_null(statement, position);
    default: {
        int64_t integer;
        if (json_is_null(L, index))
            return sqlite3_bind_null(statement, position);
        return int64_read(L, index, &integer) ? sqlite3_bind_int64(statement, position, integer)
                                              : SQLITE_MISMATCH;
    }
    }
}

static bool refuse_value(lua_State *L, int index, sqlite3_stmt *statement, int position, int code,
                         sql_error *error) {
    char number[16];
    snprintf(number, sizeof number, "%d", position);
    const char *name = sqlite3_bind_parameter_name(statement, position);
    name = name ? name : number;
    if (code != SQLITE_MISMATCH)
        sql_error_set(error, code, "parameter %s: %s", name, sqlite3_errstr(code));
    else if (lua_type(L, index) == LUA_TNUMBER)
        sql_error_set(error, code, "parameter %s: SQLite cannot store NaN", name);
    else if (lua_isstring(L, index))
        sql_error_set(error, code,
                      "parameter %s: expected an integer below 2^63, where SQLite's end; store %s "
                      "as text, with tostring",
                      name, lua_tostring(L, index));
    else
        sql_error_set(error, code,
                      "parameter %s: expected a string, number, int64_t, boolean or nil, got %s",
                      name, luaL_typename(L, index));
    return false;
}

static bool bind_named(lua_State *L, int table, sqlite3_stmt *statement, sql_error *error) {
    int count = sqlite3_bind_parameter_count(statement);
    for (int position = 1; position <= count; position++) {
        const char *name = sqlite3_bind_parameter_name(statement, position);
        if (!name || name[0] == '?')
            return !sql_error_set(error, SQLITE_MISMATCH,
                                  "parameter %d: a table fills :named parameters only; pass values "
                                  "one by one for ?, and json.encode a table to store it",
                                  position);
        lua_pushstring(L, name + 1);
        lua_rawget(L, table);
        int code = bind_value(L, -1, statement, position, SQLITE_TRANSIENT);
        if (code != SQLITE_OK)
            return refuse_value(L, -1, statement, position, code, error);
        lua_pop(L, 1);
    }
    return true;
}

static bool bind_all(lua_State *L, int at, sqlite3_stmt *statement, sql_error *error) {
    int given = lua_gettop(L) - at, count = sqlite3_bind_parameter_count(statement);
    if (given == 1 && lua_istable(L, at + 1))
        return bind_named(L, at + 1, statement, error);
    if (given != count)
        return !sql_error_set(error, SQLITE_RANGE,
                              "the SQL has %d parameter%s, but the call gave %d", count,
                              count == 1 ? "" : "s", given);
    for (int position = 1; position <= count; position++) {
        int code = bind_value(L, at + position, statement, position, SQLITE_STATIC);
        if (code != SQLITE_OK)
            return refuse_value(L, at + position, statement, position, code, error);
    }
    return true;
}

static void push_column(lua_State *L, sqlite3_stmt *row, int column) {
    sqlite3_value *cell = sqlite3_column_value(row, column);
    switch (sqlite3_value_type(cell)) {
    case SQLITE_INTEGER:
        int64_push(L, sqlite3_value_int64(cell));
        break;
    case SQLITE_FLOAT:
        lua_pushnumber(L, sqlite3_value_double(cell));
        break;
    case SQLITE_NULL:
        lua_pushnil(L);
        break;
    default: {
        const char *content = sqlite3_value_blob(cell);
        size_t length = (size_t)sqlite3_value_bytes(cell);
        if (!content && length > 0) // NULL also stands for an empty value
            luaL_error(L, "SQLite has no memory for a value of %d bytes", (int)length);
        lua_pushlstring(L, content ? content : "", length);
    }
    }
}

// Pushes each column's name. A repeated one would hide a value.
static bool push_names(lua_State *L, sqlite3_stmt *statement, int count, sql_error *error) {
    if (!lua_checkstack(L, count + SPARE_SLOTS))
        return !sql_error_set(error, SQLITE_TOOBIG, "no room on the stack for %d columns", count);
    const char *interned[count];
    for (int column = 0; column < count; column++) {
        lua_pushstring(L, sqlite3_column_name(statement, column));
        interned[column] = lua_tostring(L, -1);
        for (int earlier = 0; earlier < column; earlier++)
            if (interned[earlier] == interned[column])
                return !sql_error_set(error, SQLITE_ERROR,
                                      "two columns are named '%s': tell them apart with AS",
                                      interned[column]);
    }
    return true;
}

static void push_row(lua_State *L, sqlite3_stmt *row, int first_name, int count) {
    lua_createtable(L, 0, count);
    for (int column = 0; column < count; column++) {
        lua_pushvalue(L, first_name + column);
        push_column(L, row, column);
        lua_rawset(L, -3);
    }
}

// Each of these starts from the result of the first step, and returns that of its last.

static int push_rows(lua_State *L, sql *s, sqlite3_stmt *statement, int step, sql_error *error) {
    int first_name = lua_gettop(L) + 1, count = sqlite3_column_count(statement);
    if (step == SQLITE_ROW && !push_names(L, statement, count, error))
        return error->code;
    lua_newtable(L);
    json_mark_array(L);
    for (int index = 1; step == SQLITE_ROW; index++) {
        push_row(L, statement, first_name, count);
        lua_rawseti(L, -2, index);
        step = sql_step(s, error);
    }
    return step;
}

static int push_first(lua_State *L, sqlite3_stmt *statement, statement_shape shape, int step,
                      sql_error *error) {
    int first_name = lua_gettop(L) + 1, count = sqlite3_column_count(statement);
    if (step != SQLITE_ROW)
        lua_pushnil(L);
    else if (shape == SHAPE_VALUE)
        push_column(L, statement, 0);
    else if (push_names(L, statement, count, error))
        push_row(L, statement, first_name, count);
    else
        return error->code;
    // A write goes on to its end, which is where foreign keys are checked.
    return step == SQLITE_ROW && sqlite3_stmt_readonly(statement) ? SQLITE_DONE : step;
}

static int execute(lua_State *L, sql *s, sqlite3_stmt *statement, statement_shape shape,
                   sql_error *error) {
    int step = sql_step(s, error);
    if (shape == SHAPE_ROWS)
        step = push_rows(L, s, statement, step, error);
    else if (shape != SHAPE_CHANGES)
        step = push_first(L, statement, shape, step, error);
    while (step == SQLITE_ROW)
        step = sql_step(s, error);
    if (step != SQLITE_DONE)
        return -1;
    if (shape != SHAPE_CHANGES)
        return 1;
    sqlite3 *db = sqlite3_db_handle(statement);
    lua_pushnumber(L, sqlite3_stmt_readonly(statement) ? 0 : (double)sqlite3_changes64(db));
    int64_push(L, sqlite3_last_insert_rowid(db));
    return 2;
}

int statement_run(lua_State *L, sql *s, int at, statement_shape shape, const atomic_bool *stop,
                  sql_error *error) {
    sqlite3_stmt *statement = sql_start(s, runtime_check_bytes(L, at), stop, error);
    if (!statement)
        return -1;
    int results = bind_all(L, at, statement, error) ? execute(L, s, statement, shape, error) : -1;
    sql_finish(s);
    return results;
}
