// A value is a tag and what that needs:
//
//   a number or an integer:  | 8 bytes |
//   a string or a decimal:   | length u32 | bytes |
//   a table:                 | key | value | ... | TAG_END |, after its shape if it has one
#include "modules/stored_value.h"

#include "base/limit.h"
#include "modules/json.h"
#include "modules/json_shape.h"
#include "runtime/int64.h"
#include "runtime/marshal.h"
#include "runtime/runtime.h"

enum {
    TAG_END,
    TAG_NIL,
    TAG_FALSE,
    TAG_TRUE,
    TAG_NULL,
    TAG_NUMBER,
    TAG_SIGNED,
    TAG_UNSIGNED,
    TAG_STRING,
    TAG_DECIMAL,
    TAG_TABLE,
    TAG_ARRAY,  // a table with json_mark_array's mark
    TAG_SHAPED, // a table of `shape_fields`, and then the table whose metatable that is
};

static const char *const shape_fields[] = {JSON_NULLS_FIELD, JSON_DECIMALS_FIELD, JSON_ARRAY_FIELD};

// A shape takes two levels more than its table.
#define MOST_LEVELS (limits.nesting + 2)

typedef struct {
    lua_State *L;
    buffer *out;
    size_t max_bytes;
    fault *fault;
} encoder;

static bool put(encoder *e, char tag, const void *content, size_t length) {
    buffer_put(e->out, tag);
    buffer_append(e->out, (bytes){content, length});
    return true;
}

static bool has_room(encoder *e, size_t more) {
    return e->out->len + more <= e->max_bytes ||
           fault_set(e->fault, FAULT_TOO_LARGE, "it is larger than the limit of %zu bytes",
                     e->max_bytes);
}

static bool put_text(encoder *e, char tag, bytes text) {
    if (!has_room(e, text.len))
        return false;
    put(e, tag, &(uint32_t){(uint32_t)text.len}, sizeof(uint32_t));
    buffer_append(e->out, text);
    return true;
}

// Pushes what the metatable says of the table's shape, or nothing.
static bool push_shape(lua_State *L, int table) {
    bool any = false;
    for (size_t i = 0; i < sizeof shape_fields / sizeof *shape_fields; i++) {
        if (!luaL_getmetafield(L, table, shape_fields[i]))
            continue;
        if (!any) {
            lua_newtable(L);
            lua_insert(L, -2);
        }
        any = true;
        lua_setfield(L, -2, shape_fields[i]);
    }
    return any;
}

static bool is_marked_array(lua_State *L, int table) {
    if (!lua_getmetatable(L, table))
        return false;
    luaL_getmetatable(L, JSON_ARRAY_METATABLE);
    bool marked = lua_rawequal(L, -1, -2);
    lua_pop(L, 2);
    return marked;
}

static bool encode(encoder *e, int index, size_t level);

// NOLINTBEGIN(misc-no-recursion): MOST_LEVELS bounds it
static bool encode_table(encoder *e, int table, size_t level) {
    lua_State *L = e->L;
    if (level > MOST_LEVELS)
        return fault_set(e->fault, FAULT_INVALID,
                         "it holds itself, or is nested more than %zu deep", limits.nesting);
    luaL_checkstack(L, JSON_STACK_SLOTS, "a nested table");
    int top = lua_gettop(L);
    bool marked = is_marked_array(L, table), encoded = true;
    buffer_put(e->out, marked ? TAG_ARRAY : TAG_TABLE);
    if (!marked && push_shape(L, table)) {
        e->out->ptr[e->out->len - 1] = TAG_SHAPED;
        encoded = encode(e, top + 1, level);
        lua_settop(L, top);
    }
    for (lua_pushnil(L); encoded && lua_next(L, table); lua_settop(L, top + 1))
        encoded = encode(e, top + 1, level) && encode(e, top + 2, level) && has_room(e, 0);
    lua_settop(L, top);
    return encoded && put(e, TAG_END, NULL, 0);
}

static bool encode(encoder *e, int index, size_t level) {
    lua_State *L = e->L;
    int64_t integer;
    switch (lua_type(L, index)) {
    case LUA_TNIL:
        return put(e, TAG_NIL, NULL, 0);
    case LUA_TBOOLEAN:
        return put(e, lua_toboolean(L, index) ? TAG_TRUE : TAG_FALSE, NULL, 0);
    case LUA_TNUMBER:
        return put(e, TAG_NUMBER, &(double){lua_tonumber(L, index)}, sizeof(double));
    case LUA_TSTRING:
        return put_text(e, TAG_STRING, runtime_check_bytes(L, index));
    case LUA_TTABLE:
        return encode_table(e, index, level + 1);
    default:
        if (json_is_null(L, index))
            return put(e, TAG_NULL, NULL, 0);
        if (int64_read_unsigned(L, index, (uint64_t *)&integer))
            return put(e, TAG_UNSIGNED, &integer, sizeof integer);
        if (int64_read(L, index, &integer))
            return put(e, TAG_SIGNED, &integer, sizeof integer);
        if (luaL_testudata(L, index, JSON_DECIMAL_METATABLE))
            return put_text(e, TAG_DECIMAL,
                            (bytes){lua_touserdata(L, index), lua_objlen(L, index)});
        return fault_set(e->fault, FAULT_INVALID, "it holds a %s", luaL_typename(L, index));
    }
}
// NOLINTEND(misc-no-recursion)

bool stored_value_encode(lua_State *L, int first, buffer *out, size_t max_bytes, fault *f) {
    encoder e = {L, out, out->len + max_bytes, f};
    luaL_checkstack(L, JSON_STACK_SLOTS, "values to store");
    bool encoded = true;
    for (int index = first, top = lua_gettop(L); encoded && index <= top; index++)
        encoded = encode(&e, index, 0);
    return encoded;
}

static bool take(bytes *rest, void *out, size_t length) {
    if (rest->len < length)
        return false;
    memcpy(out, rest->ptr, length);
    *rest = bytes_after(*rest, length);
    return true;
}

static bool decode_text(lua_State *L, bytes *rest, bool is_decimal) {
    uint32_t length;
    if (!take(rest, &length, sizeof length) || rest->len < length)
        return false;
    if (is_decimal)
        marshal_push_function(L, "moonbean.json", "decimal");
    lua_pushlstring(L, rest->ptr, length);
    if (is_decimal)
        lua_call(L, 1, 1);
    *rest = bytes_after(*rest, length);
    return true;
}

static bool decode_number(lua_State *L, bytes *rest, char tag) {
    union {
        double real;
        int64_t integer;
    } number;
    if (!take(rest, &number, sizeof number))
        return false;
    if (tag == TAG_NUMBER)
        lua_pushnumber(L, number.real);
    else if (tag == TAG_SIGNED)
        int64_push(L, number.integer);
    else
        int64_push_unsigned(L, (uint64_t)number.integer);
    return true;
}

static bool decode(lua_State *L, bytes *rest);

// NOLINTBEGIN(misc-no-recursion): the size of Lua's stack bounds it
static bool decode_table(lua_State *L, bytes *rest, char tag) {
    lua_newtable(L);
    if (tag == TAG_ARRAY)
        json_mark_array(L);
    if (tag == TAG_SHAPED && !(decode(L, rest) && lua_istable(L, -1) && lua_setmetatable(L, -2)))
        return false;
    while (rest->len && *rest->ptr != TAG_END) {
        if (!decode(L, rest) || lua_isnil(L, -1) || !decode(L, rest))
            return false;
        lua_rawset(L, -3);
    }
    return take(rest, &tag, 1);
}

static bool decode(lua_State *L, bytes *rest) {
    char tag = TAG_END;
    luaL_checkstack(L, JSON_STACK_SLOTS, "stored values");
    take(rest, &tag, 1);
    if (tag == TAG_NIL)
        lua_pushnil(L);
    else if (tag == TAG_FALSE || tag == TAG_TRUE)
        lua_pushboolean(L, tag == TAG_TRUE);
    else if (tag == TAG_NULL)
        json_push_null(L);
    else if (tag >= TAG_NUMBER && tag <= TAG_UNSIGNED)
        return decode_number(L, rest, tag);
    else if (tag == TAG_STRING || tag == TAG_DECIMAL)
        return decode_text(L, rest, tag == TAG_DECIMAL);
    else
        return tag >= TAG_TABLE && tag <= TAG_SHAPED && decode_table(L, rest, tag);
    return true;
}
// NOLINTEND(misc-no-recursion)

int stored_value_decode(lua_State *L, bytes encoding) {
    int top = lua_gettop(L);
    while (encoding.len) {
        if (!decode(L, &encoding)) {
            lua_settop(L, top);
            return -1;
        }
    }
    return lua_gettop(L) - top;
}
