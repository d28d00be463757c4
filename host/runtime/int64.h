// 64-bit integers in Lua: a number while that is exact, and LuaJIT's int64_t beyond 2^53.
// Everything that takes a state can raise, and needs three free stack slots.
#pragma once

#include <lua.h>
#include <stdbool.h>
#include <stdint.h>

// What lua_type says of an FFI value. LuaJIT's headers do not name it.
#define LUA_TYPE_CDATA 10
#define INT64_EXACT_MAX (INT64_C(1) << 53)

// Equal integers are pushed as the same value, so they make one table key.
void int64_push(lua_State *L, int64_t integer);
// Whether the value is a whole number, int64_t or uint64_t that fits an int64_t.
bool int64_read(lua_State *L, int index, int64_t *integer);
// The same for what lies beyond int64_t, which only a uint64_t holds.
void int64_push_unsigned(lua_State *L, uint64_t integer);
bool int64_read_unsigned(lua_State *L, int index, uint64_t *integer);
// Replaces a whole number of any size or type with its digits. Returns whether the value was one.
bool int64_to_text(lua_State *L, int index);

// Whether the number is whole and fits. Negative zero does not, since it would lose its sign.
static inline bool int64_from_double(double number, int64_t *integer) {
    if (!(number >= -0x1p63 && number < 0x1p63))
        return false;
    *integer = (int64_t)number;
    return (double)*integer == number && (*integer != 0 || !__builtin_signbit(number));
}
