#include "runtime/message_value.h"

#include "runtime/int64.h"
#include "runtime/runtime.h"

static void push_property(lua_State *L, value v) {
    switch (v.type) {
    case VALUE_NULL:
        lua_pushnil(L);
        break;
    case VALUE_INTEGER:
        int64_push(L, v.integer);
        break;
    case VALUE_DOUBLE:
        lua_pushnumber(L, v.real);
        break;
    case VALUE_BOOLEAN:
        lua_pushboolean(L, v.boolean);
        break;
    default:
        runtime_push_bytes(L, v.text);
    }
}

void message_push_properties(lua_State *L, const message *m) {
    lua_createtable(L, 0, 4);
    bytes name;
    value v;
    for (size_t cursor = 0; message_next_property(m, &cursor, &name, &v);) {
        runtime_push_bytes(L, name);
        lua_pushvalue(L, -1);
        lua_rawget(L, -3);
        if (lua_isnil(L, -1)) {
            lua_pop(L, 1);
            push_property(L, v);
        }
        lua_rawset(L, -3);
    }
}
