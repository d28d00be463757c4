#include "base/limit.h"
#include "net/http.h"
#include "net/webhook.h"
#include "runtime/runtime.h"

static void *field_handle(lua_State *L, const char *key) {
    lua_getfield(L, 1, key);
    return runtime_check_handle(L, lua_gettop(L));
}

static int listen_on(lua_State *L, bool webhooks) {
    luaL_checktype(L, 1, LUA_TTABLE);
    http_options options = {
        .url = runtime_field_string(L, 1, "url", ""),
        .broker = field_handle(L, "broker"),
        .pool = webhooks ? NULL : field_handle(L, "pool"),
        .webhooks = webhooks,
        .max_connections = (size_t)runtime_field_number(L, 1, "maxConnections", 10000),
        .stall_timeout_ms = (int64_t)runtime_field_number(L, 1, "stallTimeoutMs", 30000),
    };
    fault f;
    const char *url = http_listen(&options, &f);
    if (!url)
        return runtime_push_fault(L, &f);
    lua_pushstring(L, url);
    return 1;
}

static int listen_main(lua_State *L) {
    return listen_on(L, false);
}

static int listen_webhooks(lua_State *L) {
    return listen_on(L, true);
}

// The state's own thread is waiting meanwhile, and nothing here can raise.
static void replace_webhooks(void *state) {
    lua_State *L = state;
    webhook_clear();
    for (lua_pushnil(L); lua_next(L, 1); lua_pop(L, 1))
        webhook_add(runtime_check_bytes(L, -2), runtime_check_bytes(L, -1));
}

static int set_webhooks(lua_State *L) {
    luaL_checktype(L, 1, LUA_TTABLE);
    for (lua_pushnil(L); lua_next(L, 1); lua_pop(L, 1))
        luaL_argcheck(L, lua_type(L, -2) == LUA_TSTRING && lua_type(L, -1) == LUA_TSTRING, 1,
                      "expected destinations by path");
    http_configure(replace_webhooks, L);
    return 0;
}

static int set_ready(lua_State *L) {
    http_set_ready(lua_toboolean(L, 1) ? NULL : luaL_optstring(L, 2, "the host is not ready"));
    return 0;
}

static int quiesce(lua_State *L) {
    (void)L;
    http_quiesce();
    return 0;
}

static int close_all(lua_State *L) {
    (void)L;
    http_close();
    return 0;
}

static int body_limit(lua_State *L) {
    lua_pushnumber(L, (double)limits.body_bytes);
    return 1;
}

int luaopen_http(lua_State *L) {
    static const luaL_Reg functions[] = {
        {"listen", listen_main},        {"listen_webhooks", listen_webhooks},
        {"set_webhooks", set_webhooks}, {"set_ready", set_ready},
        {"quiesce", quiesce},           {"close", close_all},
        {"body_limit", body_limit},     {0}};
    luaL_newlib(L, functions);
    return 1;
}
