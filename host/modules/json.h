// JSON to and from Lua values, losing nothing. Lua reaches it as moonbean.json.
//
// Bad input is a fault. These functions raise only when the state runs out of memory, and then
// leak nothing.
#pragma once

#include "base/buffer.h"
#include "base/fault.h"
#include "base/json_scan.h"

#include <lua.h>

// Pushes one value, or pushes nothing and returns false. A document of `null` is json.null.
bool json_decode(lua_State *L, bytes text, fault *f);

typedef struct {
    json_packed *packed;   // the text's tokens, if it has been scanned already
    bool decimals_as_text; // any number but a 64-bit integer is kept as the text that spells it
} json_reading;

bool json_decode_as(lua_State *L, bytes text, json_reading how, fault *f);
// Reads the options of json.decode, which may be none or nil. Raises for wrong ones.
json_reading json_check_reading(lua_State *L, int index);

// Appends the value at `index`, and refuses to append more than `max_bytes`. On a fault the buffer
// keeps its old length. Something other than the C stack must own `out`, in case this raises.
bool json_encode(lua_State *L, int index, buffer *out, size_t max_bytes, fault *f);

typedef struct {
    bool pretty; // indented, with members in order of name
    bool lossy;  // for display: U+FFFD for a byte that is not UTF-8, and null for NaN and infinity
} json_style;

bool json_encode_styled(lua_State *L, int index, json_style style, buffer *out, size_t max_bytes,
                        fault *f);

// Whether the whole text is a number as JSON spells it.
bool json_is_number(bytes text);

// Marks the table on top of the stack, so that it is encoded as an array even when it is empty.
void json_mark_array(lua_State *L);

// json.null is the light userdata NULL.
static inline bool json_is_null(lua_State *L, int index) {
    return lua_type(L, index) == LUA_TLIGHTUSERDATA && !lua_touserdata(L, index);
}

static inline void json_push_null(lua_State *L) {
    lua_pushlightuserdata(L, NULL);
}
