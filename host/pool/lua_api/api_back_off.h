// ctx:backOff. It can raise.
#pragma once

#include "pool/lua_api/api.h"

int api_back_off(lua_State *L);
