#include "modules/scratch.h"

#include <lauxlib.h>

#define METATABLE "moonbean.scratch"

static int collect(lua_State *L) {
    buffer_free(luaL_checkudata(L, 1, METATABLE));
    return 0;
}

buffer *scratch_push(lua_State *L) {
    buffer *b = lua_newuserdata(L, sizeof *b);
    *b = (buffer){0};
    if (luaL_newmetatable(L, METATABLE)) {
        lua_pushcfunction(L, collect);
        lua_setfield(L, -2, "__gc");
    }
    lua_setmetatable(L, -2);
    return b;
}
