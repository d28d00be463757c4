// moonbean.native.outbox
#include "outbox/outbox.h"
#include "runtime/runtime.h"
#include "store/outbox_table.h"

static int start(lua_State *L) {
    fault f;
    outbox *o = outbox_start(runtime_check_handle(L, 1), &f);
    if (!o)
        return runtime_push_fault(L, &f);
    lua_pushlightuserdata(L, o);
    return 1;
}

static int stop(lua_State *L) {
    outbox_stop(runtime_check_handle(L, 1));
    return 0;
}

static int schema(lua_State *L) {
    lua_pushstring(L, outbox_schema);
    return 1;
}

int luaopen_outbox(lua_State *L) {
    static const luaL_Reg functions[] = {
        {"start", start}, {"stop", stop}, {"schema", schema}, {NULL, NULL}};
    luaL_newlib(L, functions);
    return 1;
}
