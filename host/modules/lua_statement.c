#include "modules/lua_statement.h"

#include "modules/json.h"
#include "runtime/int64.h"
#include "runtime/runtime.h"

// Room for a row, a name, a value and what int64_push needs.
#define SPARE_SLOTS 8

typedef struct {
    statement statement;
    lua_State *L;
    int at;         // the SQL's place on the stack
    int first_name; // the columns' names follow it there, and then the list of rows
    int rows;
} lua_statement;

static bool read_other(statement *s, lua_State *L, int index, cell *out) {
    out->type = json_is_null(L, index) ? CELL_NULL : CELL_INTEGER;
    if (out->type == CELL_NULL || int64_read(L, index, &out->integer))
        return true;
    if (lua_isstring(L, index))
        return statement_fail(s, ERROR_MISMATCH,
                              "expected an integer below 2^63, where SQLite's end; store %s as "
                              "text, with tostring",
                              lua_tostring(L, index));
    return statement_fail(s, ERROR_MISMATCH,
                          "expected a string, number, int64_t, boolean or nil, got %s",
                          luaL_typename(L, index));
}

static bool read_cell(statement *s, lua_State *L, int index, cell *out) {
    switch (lua_type(L, index)) {
    case LUA_TNUMBER: {
        double number = lua_tonumber(L, index);
        out->type = int64_from_double(number, &out->integer) ? CELL_INTEGER : CELL_REAL;
        if (out->type == CELL_REAL)
            out->real = number;
        return true;
    }
    case LUA_TSTRING:
        out->type = CELL_TEXT;
        out->text.ptr = lua_tolstring(L, index, &out->text.len);
        return true;
    case LUA_TBOOLEAN:
        *out = (cell){CELL_INTEGER, .integer = lua_toboolean(L, index)};
        return true;
    case LUA_TNIL:
        out->type = CELL_NULL;
        return true;
    default:
        return read_other(s, L, index, out);
    }
}

static bool give_parameter(statement *s, int position, const char *name, cell *out) {
    const lua_statement *self = CONTAINER_OF(s, lua_statement, statement);
    lua_State *L = self->L;
    if (!name)
        return read_cell(s, L, self->at + position, out);
    lua_pushstring(L, name);
    lua_rawget(L, self->at + 1);
    bool read = read_cell(s, L, -1, out);
    lua_pop(L, 1); // the table still holds it
    return read;
}

static void push_cell(lua_State *L, const cell *c) {
    if (c->type == CELL_INTEGER)
        int64_push(L, c->integer);
    else if (c->type == CELL_TEXT)
        lua_pushlstring(L, c->text.ptr, c->text.len);
    else if (c->type == CELL_REAL)
        lua_pushnumber(L, c->real);
    else
        lua_pushnil(L);
}

static void push_list(lua_State *L) {
    lua_newtable(L);
    json_mark_array(L);
}

// A repeated name would hide a value.
static bool take_columns(statement *s, const char *const *names, int count) {
    lua_statement *self = CONTAINER_OF(s, lua_statement, statement);
    lua_State *L = self->L;
    if (!lua_checkstack(L, count + SPARE_SLOTS))
        return statement_fail(s, ERROR_TOO_BIG, "no room on the stack for %d columns", count);
    self->first_name = lua_gettop(L) + 1;
    const char *interned[count];
    for (int column = 0; column < count; column++) {
        lua_pushstring(L, names[column]);
        interned[column] = lua_tostring(L, -1);
        for (int earlier = 0; earlier < column; earlier++)
            if (interned[earlier] == interned[column])
                return statement_fail(s, ERROR_GENERAL,
                                      "two columns are named '%s': tell them apart with AS",
                                      interned[column]);
    }
    if (s->shape == SHAPE_ROWS)
        push_list(L);
    return true;
}

static void take_row(statement *s, const cell *cells, int count) {
    lua_statement *self = CONTAINER_OF(s, lua_statement, statement);
    lua_State *L = self->L;
    self->rows++;
    if (s->shape == SHAPE_VALUE) {
        push_cell(L, cells);
        return;
    }
    lua_createtable(L, 0, count);
    for (int column = 0; column < count; column++) {
        lua_pushvalue(L, self->first_name + column);
        push_cell(L, &cells[column]);
        lua_rawset(L, -3);
    }
    if (s->shape == SHAPE_ROWS)
        lua_rawseti(L, -2, self->rows);
}

int lua_statement_run(lua_State *L, int at, transaction *t, statement *s) {
    lua_statement self = {*s, L, .at = at};
    int given = lua_gettop(L) - at;
    self.statement.text = runtime_check_bytes(L, at);
    self.statement.parameter_count =
        given == 1 && lua_istable(L, at + 1) ? PARAMETERS_BY_NAME : given;
    self.statement.parameter = give_parameter;
    self.statement.columns = take_columns;
    self.statement.row = take_row;
    if (!transaction_run(t, &self.statement))
        return -1;
    s->last_rowid = self.statement.last_rowid;
    if (s->shape == SHAPE_CHANGES) {
        lua_pushnumber(L, (double)self.statement.changes);
        int64_push(L, s->last_rowid);
        return 2;
    }
    if (!self.rows && s->shape == SHAPE_ROWS)
        push_list(L);
    else if (!self.rows)
        lua_pushnil(L);
    return 1;
}
