#include "runtime/int64.h"

#include <lauxlib.h>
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

static void push_cdata(lua_State *L, bool is_signed, const void *integer) {
    lua_pushnil(L);
    void *cell = convert(L, is_signed);
    if (cell)
        memcpy(cell, integer, sizeof(int64_t));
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
