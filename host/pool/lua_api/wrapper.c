#include "pool/lua_api/wrapper.h"

#include "base/limit.h"
#include "modules/json.h"
#include "pool/lua_api/api.h"
#include "runtime/runtime.h"

enum { HANDLER = 1, MESSAGE, CTX };
// As api_send wants them.
enum { DESTINATION = 2, BODY, OPTIONS };

static int list_messages(lua_State *L) {
    const instance *in = instance_of(L);
    if (in->batch.count) {
        handle_push_batch(L, in);
        lua_replace(L, MESSAGE);
    }
    return 0;
}

// Pushes a copy of the handler's options, with what `outgoing` adds to them.
static void push_options(lua_State *L, const script *s, bool is_json) {
    lua_newtable(L);
    lua_pushstring(L, s->outgoing_connection);
    lua_setfield(L, -2, "connection");
    lua_pushstring(L, is_json ? "application/json" : NULL);
    lua_setfield(L, -2, "contentType");
    if (lua_isnil(L, OPTIONS))
        return;
    for (lua_pushnil(L); lua_next(L, OPTIONS);) {
        lua_pushvalue(L, -2);
        lua_insert(L, -2);
        lua_rawset(L, -4);
    }
}

static void encode_body(lua_State *L, runner *r) {
    fault f;
    r->scratch.len = 0;
    if (!json_encode(L, BODY, &r->scratch, limits.body_bytes, &f))
        luaL_error(L, "outgoing: what the handler returned: %s", f.text);
    runtime_push_bytes(L, buffer_bytes(&r->scratch));
    lua_replace(L, BODY);
}

// The stack holds `ctx` and the handler's two results.
static int send_result(lua_State *L) {
    const instance *in = instance_of(L);
    const script *s = in->script;
    if (!s->outgoing || in->runner->call.ended)
        return 0;
    lua_pushstring(L, s->outgoing);
    lua_insert(L, DESTINATION);
    if (!lua_isnil(L, OPTIONS) && !lua_istable(L, OPTIONS))
        return luaL_error(L, "outgoing: the handler's second result must be a table of options");
    bool is_scalar = lua_type(L, BODY) != LUA_TSTRING && !lua_istable(L, BODY);
    if (is_scalar)
        encode_body(L, in->runner);
    if (is_scalar || s->outgoing_connection) {
        push_options(L, s, is_scalar);
        lua_replace(L, OPTIONS);
    }
    return api_send(L);
}

int wrapper_call(lua_State *L) {
    fence_call_host(L, list_messages);
    lua_pushvalue(L, CTX);
    lua_insert(L, HANDLER);
    lua_call(L, 2, 2);
    return lua_isnil(L, 2) ? 0 : fence_call_host(L, send_result);
}
