// Proves that the LuaJIT in this process has the changes in patches/luajit.
#pragma once

#include <lua.h>

// Raises if it has not. The state needs the standard library. Only the first success costs
// anything.
void luajit_check(lua_State *L);

// The count for lua_sethook that stops a state wherever it is: see patches/luajit.
#define HOOK_STOP (-1)
