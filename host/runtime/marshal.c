#include "runtime/marshal.h"

#include "runtime/runtime.h"

void marshal_push_function(lua_State *L, const char *module, const char *name) {
    lua_getglobal(L, "require");
    lua_pushstring(L, module);
    lua_call(L, 1, 1);
    lua_getfield(L, -1, name);
    lua_remove(L, -2);
}

bytes marshal_encode(lua_State *L) {
    marshal_push_function(L, "string.buffer", "encode");
    lua_insert(L, -2);
    lua_call(L, 1, 1);
    return runtime_check_bytes(L, -1);
}

void marshal_decode(lua_State *L, bytes encoding) {
    marshal_push_function(L, "string.buffer", "decode");
    runtime_push_bytes(L, encoding);
    lua_call(L, 1, 1);
}
