#include "runtime/int64.h"

#include <lauxlib.h>
#include <string.h>

// The C API can neither make cdata nor tell its type, so a Lua function does both. It returns a
// fresh int64_t, whose bytes are then safe to touch: zero, or else its argument's value.
static const char converter[] =
    "local ffi = require 'ffi'\n"
    "local signed, unsigned = ffi.typeof 'int64_t', ffi.typeof 'uint64_t'\n"
    "return function(x)\n"
    "  if not x then return signed() end\n"
    "  if ffi.istype(signed, x) or ffi.istype(unsigned, x) and signed(x) >= 0 then\n"
    "    return signed(x)\n"
    "  end\n"
    "end";

// Replaces the value on top of the stack, and returns the new one's bytes or NULL.
static void *convert(lua_State *L) {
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
    lua_call(L, 1, 1);
    return lua_type(L, -1) == LUA_TYPE_CDATA ? (void *)lua_topointer(L, -1) : NULL;
}

void int64_push(lua_State *L, int64_t integer) {
    if (integer >= -INT64_EXACT_MAX && integer <= INT64_EXACT_MAX) {
        lua_pushnumber(L, (double)integer);
        return;
    }
    lua_pushnil(L);
    void *cell = convert(L);
    if (cell)
        memcpy(cell, &integer, sizeof integer);
}

bool int64_read(lua_State *L, int index, int64_t *integer) {
    int type = lua_type(L, index);
    if (type == LUA_TNUMBER)
        return int64_from_double(lua_tonumber(L, index), integer);
    if (type != LUA_TYPE_CDATA)
        return false;
    lua_pushvalue(L, index);
    const void *cell = convert(L);
    if (cell)
        memcpy(integer, cell, sizeof *integer);
    lua_pop(L, 1);
    return cell != NULL;
}
