#include "runtime/runtime.h"

static int read_file(lua_State *L) {
    runtime_push_bytes(L, runtime_file(runtime_check_bytes(L, 1)));
    return 1;
}

int luaopen_embedded(lua_State *L) {
    static const luaL_Reg functions[] = {{"read", read_file}, {0}};
    luaL_newlib(L, functions);
    return 1;
}
