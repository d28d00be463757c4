#include "modules/lua_statement.h"

#include "base/decimal.h"
#include "modules/json.h"
#include "modules/json_shape.h"
#include "runtime/int64.h"
#include "runtime/runtime.h"

#include <math.h>

// Room for a row, a name, a value and what int64_push needs.
#define SPARE_SLOTS 8

static char *digits_of(statement *s) {
    return CONTAINER_OF(s, lua_statement, statement)->digits;
}

static bool read_other(statement *s, lua_State *L, int index, cell *out) {
    out->type = json_is_null(L, index) ? CELL_NULL : CELL_INTEGER;
    if (out->type == CELL_NULL || int64_read(L, index, &out->integer))
        return true;
    if (luaL_testudata(L, index, JSON_DECIMAL_METATABLE)) {
        *out = (cell){CELL_TEXT, .text = {lua_touserdata(L, index), lua_objlen(L, index)}};
        return true;
    }
    uint64_t large;
    if (s->room && int64_read_unsigned(L, index, &large)) {
        *out = (cell){CELL_TEXT, .text = decimal_write_digits(large, digits_of(s))};
        return true;
    }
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
        *out = (cell){s->room ? CELL_BOOLEAN : CELL_INTEGER, .integer = lua_toboolean(L, index)};
        return true;
    case LUA_TNIL:
        out->type = CELL_NULL;
        return true;
    default:
        return read_other(s, L, index, out);
    }
}

static bool add_json(statement *s, lua_State *L, int index) {
    fault f;
    size_t most_bytes = s->memory_limit_bytes ? s->memory_limit_bytes : SIZE_MAX;
    return json_encode(L, index, s->room, most_bytes, &f) ||
           statement_fail(s, ERROR_MISMATCH, "%s", f.text);
}

// A key that is not a place in the list would be left out.
static bool is_list(lua_State *L, int index, size_t *length) {
    double last = 0;
    *length = 0;
    for (lua_pushnil(L); lua_next(L, index); lua_pop(L, 1), ++*length) {
        double key = lua_type(L, -2) == LUA_TNUMBER ? lua_tonumber(L, -2) : 0;
        last = key >= 1 && key == floor(key) ? fmax(last, key) : INFINITY;
    }
    return last == (double)*length;
}

// Adds the elements of the table on top of the stack to the statement's room.
// NOLINTNEXTLINE(misc-no-recursion): no deeper than LIST_DEPTH
static bool add_list(statement *s, lua_State *L, int depth) {
    size_t length;
    if (depth > LIST_DEPTH || !lua_checkstack(L, SPARE_SLOTS))
        return statement_fail(s, ERROR_TOO_BIG, "an array has at most %d dimensions", LIST_DEPTH);
    if (!is_list(L, lua_gettop(L), &length))
        return statement_fail(
            s, ERROR_MISMATCH,
            "an array needs a list with no other keys, and json.null for any NULL");
    for (size_t i = 1; i <= length; i++, lua_pop(L, 1)) {
        lua_rawgeti(L, -1, (int)i);
        cell element;
        if (!lua_istable(L, -1)) {
            if (!read_cell(s, L, -1, &element))
                return false;
            cell_list_add(s->room, &element);
        } else {
            bool json = s->tables == TABLE_AS_JSON_LIST;
            size_t opened = cell_list_open(s->room, json ? CELL_TEXT : CELL_LIST);
            if (!(json ? add_json(s, L, lua_gettop(L)) : add_list(s, L, depth + 1)))
                return false;
            cell_list_close(s->room, opened);
        }
        // A small table can hold one large value many times over.
        if (s->memory_limit_bytes && s->room->len > 2 * s->memory_limit_bytes)
            return statement_fail(s, ERROR_TOO_BIG, "the array is larger than memoryLimit allows");
    }
    return true;
}

static bool read_parameter(statement *s, lua_State *L, int index, cell *out) {
    if (s->tables == TABLE_REFUSED || !lua_istable(L, index))
        return read_cell(s, L, index, out);
    int top = lua_gettop(L);
    lua_pushvalue(L, index);
    bool json = s->tables == TABLE_AS_JSON,
         read = json ? add_json(s, L, top + 1) : add_list(s, L, 1);
    lua_settop(L, top);
    *out = (cell){json ? CELL_TEXT : CELL_LIST, .text = buffer_bytes(s->room)};
    return read;
}

static bool give_parameter(statement *s, int position, const char *name, cell *out) {
    const lua_statement *self = CONTAINER_OF(s, lua_statement, statement);
    lua_State *L = self->L;
    if (!name)
        return read_parameter(s, L, self->at + position, out);
    lua_pushstring(L, name);
    lua_rawget(L, self->at + 1);
    bool read = read_parameter(s, L, -1, out);
    lua_pop(L, 1); // the table still holds it
    return read;
}

static void push_list(lua_State *L) {
    lua_newtable(L);
    json_mark_array(L);
}

// NOLINTNEXTLINE(misc-no-recursion): no deeper than LIST_DEPTH
void lua_statement_push_cell(lua_State *L, const cell *c) {
    if (c->type == CELL_LIST) {
        luaL_checkstack(L, SPARE_SLOTS, "for an array");
        push_list(L);
        bytes rest = c->text;
        cell element;
        for (int i = 1; cell_list_next(&rest, &element); i++) {
            if (element.type == CELL_NULL)
                json_push_null(L);
            else
                lua_statement_push_cell(L, &element);
            lua_rawseti(L, -2, i);
        }
    } else if (c->type == CELL_BOOLEAN)
        lua_pushboolean(L, (int)c->integer);
    else if (c->type == CELL_INTEGER)
        int64_push(L, c->integer);
    else if (c->type == CELL_TEXT)
        lua_pushlstring(L, c->text.ptr, c->text.len);
    else if (c->type == CELL_REAL)
        lua_pushnumber(L, c->real);
    else
        lua_pushnil(L);
}

// A repeated name would hide a value.
bool lua_statement_push_names(lua_State *L, statement *s, const char *const *names, int count) {
    if (!lua_checkstack(L, count + SPARE_SLOTS))
        return statement_fail(s, ERROR_TOO_BIG, "no room on the stack for %d columns", count);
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
    return true;
}

static bool take_columns(statement *s, const char *const *names, int count) {
    lua_statement *self = CONTAINER_OF(s, lua_statement, statement);
    self->first_name = lua_gettop(self->L) + 1;
    if (!lua_statement_push_names(self->L, s, names, count))
        return false;
    if (s->shape == SHAPE_ROWS)
        push_list(self->L);
    return true;
}

static void take_row(statement *s, const cell *cells, int count) {
    lua_statement *self = CONTAINER_OF(s, lua_statement, statement);
    lua_State *L = self->L;
    self->rows++;
    if (s->shape == SHAPE_VALUE) {
        lua_statement_push_cell(L, cells);
        return;
    }
    lua_createtable(L, 0, count);
    for (int column = 0; column < count; column++) {
        lua_pushvalue(L, self->first_name + column);
        lua_statement_push_cell(L, &cells[column]);
        lua_rawset(L, -3);
    }
    if (s->shape == SHAPE_ROWS)
        lua_rawseti(L, -2, self->rows);
}

void lua_statement_begin(lua_State *L, int at, lua_statement *self, const statement *s) {
    *self = (lua_statement){*s, L, .at = at};
    int given = lua_gettop(L) - at;
    self->statement.text = runtime_check_bytes(L, at);
    self->statement.parameter_count =
        given == 1 && lua_istable(L, at + 1) ? PARAMETERS_BY_NAME : given;
    self->statement.parameter = give_parameter;
    self->statement.columns = take_columns;
    self->statement.row = take_row;
}

int lua_statement_finish(const lua_statement *self) {
    const statement *s = &self->statement;
    lua_State *L = self->L;
    if (s->shape == SHAPE_NOTHING)
        return 0;
    if (s->shape == SHAPE_CHANGES) {
        lua_pushnumber(L, (double)s->changes);
        if (s->without_rowids)
            return 1;
        int64_push(L, s->last_rowid);
        return 2;
    }
    if (!self->rows && s->shape == SHAPE_ROWS)
        push_list(L);
    else if (!self->rows)
        lua_pushnil(L);
    return 1;
}

int lua_statement_run(lua_State *L, int at, transaction *t, statement *s) {
    lua_statement self;
    lua_statement_begin(L, at, &self, s);
    if (!transaction_run(t, &self.statement))
        return -1;
    s->last_rowid = self.statement.last_rowid;
    return lua_statement_finish(&self);
}
