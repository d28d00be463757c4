// Carries plain data between Lua states, as string.buffer's encoding. Both functions can raise.
#pragma once

#include "base/bytes.h"

#include <lua.h>

// Replaces the value on top of the stack with its encoding, and returns that string.
bytes marshal_encode(lua_State *L);
// Pushes the value.
void marshal_decode(lua_State *L, bytes encoding);
// Pushes require(module)[name].
void marshal_push_function(lua_State *L, const char *module, const char *name);
