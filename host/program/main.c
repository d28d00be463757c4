// The entry point hands the command line to Lua, where everything cold happens.
#include "runtime/runtime.h"

#include <signal.h>
#include <stdio.h>

typedef struct {
    char **arguments;
    int status;
} invocation;

static int run(lua_State *L) {
    invocation *call = lua_touserdata(L, 1);
    runtime_open(L);
    lua_pushcfunction(L, runtime_traceback);
    if (luaL_loadstring(L, "return require('moonbean.cli.main').main(...)") != 0)
        return lua_error(L);
    lua_newtable(L);
    for (int i = 0; call->arguments[i]; i++) {
        lua_pushstring(L, call->arguments[i]);
        lua_rawseti(L, -2, i);
    }
    if (lua_pcall(L, 1, 1, -3) != 0)
        return lua_error(L);
    call->status = (int)lua_tointeger(L, -1);
    return 0;
}

int main(int argc, char **argv) {
    (void)argc;
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN); // a file size limit is then a failed write, like a full disk
    invocation call = {argv, 1};
    lua_State *L = luaL_newstate();
    if (lua_cpcall(L, run, &call) != 0)
        fprintf(stderr, "moonbean: %s\n", lua_tostring(L, -1));
    lua_close(L);
    return call.status;
}
