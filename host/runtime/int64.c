#include "runtime/int64.h"

#include <lauxlib.h>
#include <math.h>
#include <string.h>

// The C API can neither make cdata nor tell its type, so a Lua function does both. It returns a
// fresh value of the type asked for, whose bytes are then safe to touch: zero, or else a copy of x.
static const char converter[] =
    "local ffi = require 'ffi'\n"
    "local signed, unsigned = ffi.typeof 'int64_t', ffi.typeof 'uint64_t'\n"
    "return function(x, is_signed)\n"
    "  local wanted = is_signed and signed or unsigned\n"
    "  if not x then return wanted() end\n"
    "  if ffi.istype(wanted, x) or ffi.istype(unsigned, x) and signed(x) >= 0 then\n"
    "    return wanted(x)\n"
    "  end\n"
    "end";

// Replaces the value on top of the stack, and returns the new one's bytes or NULL.
static void *convert(lua_State *L, bool is_signed) {
    lua_getfield(L, LUA_REGISTRYINDEX, "moonbean.int64");
    if (lua_isnil(L, -1)) {
        lua_pop(L, 1);
        if (luaL_loadbuffer(L, converter, sizeof converter - 1, "=int64") != 0)
            lua_error(L);
        lua_call(L, 0, 1);
        lua_pushvalue(L, -1);
        lua_setfield(L, LUA_REGISTRYINDEX, "moonbean.int64");
    }
    lua_insert(L, -2);
    lua_pushboolean(L, is_signed);
    lua_call(L, 2, 1);
    return lua_type(L, -1) == LUA_TYPE_CDATA ? (void *)lua_topointer(L, -1) : NULL;
}

// Pushes the weak table of the values of one type that are in use.
static void push_living(lua_State *L, bool is_signed) {
    if (!luaL_newmetatable(L, is_signed ? "moonbean.int64s" : "moonbean.uint64s"))
        return;
    lua_pushliteral(L, "v");
    lua_setfield(L, -2, "__mode");
    lua_pushvalue(L, -1);
    lua_setmetatable(L, -2);
}

// The same bits as a double make a key that takes no memory of its own, but NaN cannot be one.
static void push_key(lua_State *L, const void *integer) {
    double key;
    memcpy(&key, integer, sizeof key);
    if (isnan(key))
        lua_pushlstring(L, integer, sizeof key);
    else
        lua_pushnumber(L, key);
}

// A table tells cdata keys apart by address, so equal integers share one object.
static void push_cdata(lua_State *L, bool is_signed, const void *integer) {
    luaL_checkstack(L, 4, "a 64-bit integer");
    push_living(L, is_signed);
    push_key(L, integer);
    lua_rawget(L, -2);
    if (lua_isnil(L, -1)) {
        void *cell = convert(L, is_signed);
        if (cell)
            memcpy(cell, integer, sizeof(int64_t));
        push_key(L, integer);
        lua_pushvalue(L, -2);
        lua_rawset(L, -4);
    }
    lua_remove(L, -2);
}

static bool read_cdata(lua_State *L, int index, bool is_signed, void *integer) {
    if (lua_type(L, index) != LUA_TYPE_CDATA)
        return false;
    lua_pushvalue(L, index);
    const void *cell = convert(L, is_signed);
    if (cell)
        memcpy(integer, cell, sizeof(int64_t));
    lua_pop(L, 1);
    return cell != NULL;
}

void int64_push(lua_State *L, int64_t integer) {
    if (integer >= -INT64_EXACT_MAX && integer <= INT64_EXACT_MAX)
        lua_pushnumber(L, (double)integer);
    else
        push_cdata(L, true, &integer);
}

bool int64_read(lua_State *L, int index, int64_t *integer) {
    if (lua_type(L, index) == LUA_TNUMBER)
        return int64_from_double(lua_tonumber(L, index), integer);
    return read_cdata(L, index, true, integer);
}

void int64_push_unsigned(lua_State *L, uint64_t integer) {
    push_cdata(L, false, &integer);
}

bool int64_read_unsigned(lua_State *L, int index, uint64_t *integer) {
    return read_cdata(L, index, false, integer);
}

bool int64_to_text(lua_State *L, int index) {
    if (lua_type(L, index) == LUA_TNUMBER) {
        double number = lua_tonumber(L, index);
        if (!isfinite(number) || number != floor(number))
            return false;
        lua_pushnumber(L, number + 0.0); // which makes -0 the 0 that it equals
        lua_replace(L, index < 0 ? index - 1 : index);
    } else if (lua_type(L, index) != LUA_TYPE_CDATA) {
        return false;
    }
    return lua_tostring(L, index) != NULL;
}
