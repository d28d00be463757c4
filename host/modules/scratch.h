// Heap memory that may be held across calls that raise.
#pragma once

#include "base/buffer.h"

#include <lua.h>

// Pushes a userdata that holds an empty buffer. The collector frees it, but cannot see its size:
// call buffer_free as soon as it has served.
buffer *scratch_push(lua_State *L);
