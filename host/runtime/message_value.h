// Messages' properties as Lua values.
#pragma once

#include "message/message.h"

#include <lua.h>

// Pushes a new table of them all. It can raise.
void message_push_properties(lua_State *L, const message *m);
