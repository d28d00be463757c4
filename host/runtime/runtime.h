// What every Lua state in the host shares. Unless it says otherwise, each function here can raise.
#pragma once

#include "base/bytes.h"
#include "base/fault.h"
#include "base/histogram.h"

#include <lauxlib.h>
#include <lua.h>

// Opens the standard library, and lets `require` find the embedded modules first. Raises on a
// LuaJIT that is not ours.
void runtime_open(lua_State *L);
// A file below lua/, or an absent string. Does not raise.
bytes runtime_file(bytes path);
// The message handler for lua_pcall that adds a traceback.
int runtime_traceback(lua_State *L);

bytes runtime_check_bytes(lua_State *L, int index);
// Pushes nil for an absent string.
void runtime_push_bytes(lua_State *L, bytes text);
// A light userdata that another binding returned.
void *runtime_check_handle(lua_State *L, int index);
// Pushes nil, the text and the code's name, and returns 3.
int runtime_push_fault(lua_State *L, const fault *f);

// Fields of the table at `index`, or the default for nil. The table keeps the string alive.
const char *runtime_field_string(lua_State *L, int index, const char *key, const char *otherwise);
double runtime_field_number(lua_State *L, int index, const char *key, double otherwise);
bool runtime_field_boolean(lua_State *L, int index, const char *key, bool otherwise);

// These set a field of the table on top of the stack.
void runtime_set_bytes(lua_State *L, const char *key, bytes text);
void runtime_set_number(lua_State *L, const char *key, double number);
void runtime_set_boolean(lua_State *L, const char *key, bool boolean);
// A moonbean.Histogram.
void runtime_set_histogram(lua_State *L, const char *key, const histogram *h);
