// Messages' properties as Lua values. Both functions can raise.
#pragma once

#include "message/message.h"

#include <lua.h>

void message_push_property(lua_State *L, value v);
// Pushes a new table of them all.
void message_push_properties(lua_State *L, const message *m);
