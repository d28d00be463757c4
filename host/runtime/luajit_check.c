#include "runtime/luajit_check.h"

#include <lauxlib.h>
#include <stdatomic.h>
#include <stdbool.h>

static const char proof[] = "assert('pay-' .. 4104766822976631 == 'pay-4104766822976631')\n"
                            "assert(('%d'):format(2 ^ 64) == '18446744073709551616')\n"
                            "assert('pay-' .. -9007199254740993LL == 'pay--9007199254740993')\n"
                            "assert(table.concat({ -1ULL }) == '18446744073709551615')\n"
                            "assert(tostring(1LL) == '1')";

static void ignore_hook(lua_State *L, lua_Debug *where) {
    (void)L;
    (void)where;
}

static bool stops_patterns(lua_State *L) {
    luaL_loadstring(L, "string.match('a', 'a*')");
    lua_sethook(L, ignore_hook, LUA_MASKCOUNT, HOOK_STOP);
    bool stopped = lua_pcall(L, 0, 0, 0) != 0;
    lua_sethook(L, NULL, 0, 0);
    lua_pop(L, stopped);
    return stopped;
}

void luajit_check(lua_State *L) {
    static atomic_bool proved;
    if (proved)
        return;
    if (luaL_loadstring(L, proof) != 0 || lua_pcall(L, 0, 0, 0) != 0 || !stops_patterns(L))
        luaL_error(L,
                   "this executable's LuaJIT lacks Moonbean's patches, and would round long ids: "
                   "build it with ./dev build, or with CMake and no other LuaJIT");
    proved = true;
}
