// Plain Lua data as bytes that can be kept on disk. Unlike JSON it keeps nil, any string, any
// number and any key; unlike marshal.h it keeps what json_shape.h says of a table. Other metatables
// are left behind.
//
// The encoding is part of the database's format. Both functions can raise for lack of memory.
#pragma once

#include "base/buffer.h"
#include "base/fault.h"

#include <lua.h>

// Appends the values from `first` to the top of the stack. Something other than the C stack must
// own `out`.
bool stored_value_encode(lua_State *L, int first, buffer *out, size_t max_bytes, fault *f);
// Pushes them again, and returns how many; or pushes nothing and returns -1 for a damaged encoding.
int stored_value_decode(lua_State *L, bytes encoding);
