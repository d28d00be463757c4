// What the build puts inside the executable. Each list ends with an entry that has no name.
#pragma once

#include "base/bytes.h"

#include <lauxlib.h>

typedef struct {
    const char *path; // below lua/, or console/NAME
    bytes content;
} embedded_file;

extern const embedded_file embedded_files[];
// host/*/NAME_binding.c defines luaopen_NAME, which Lua requires as "moonbean.native.NAME".
extern const luaL_Reg embedded_bindings[];
