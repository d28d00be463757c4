#include "base/limit.h"
#include "protocols/http/http.h"
#include "protocols/http/webhook.h"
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

static void replace_webhooks(void *list) {
    webhook_replace(*(webhook_list *)list);
}

// Reads the entry on top of the stack. Only the first pass, with no `out`, can raise.
static void read_webhook(lua_State *L, webhook *out) {
    int table = lua_gettop(L);
    luaL_checktype(L, table - 1, LUA_TSTRING);
    luaL_checktype(L, table, LUA_TTABLE);
    const char *destination = runtime_field_string(L, table, "destination", "");
    const char *verify = runtime_field_string(L, table, "verify", NULL);
    webhook w = {.scheme = verify ? webhook_scheme_named(verify) : NULL,
                 .max_bytes = (uint64_t)runtime_field_number(L, table, "maxBytes", 0),
                 .reply_timeout_ms = (int64_t)runtime_field_number(L, table, "replyTimeout", 0)};
    luaL_argcheck(L, w.scheme || !verify, 1, "there is no such way to verify");
    lua_getfield(L, table, "keys");
    int keys = lua_gettop(L);
    luaL_checktype(L, keys, LUA_TTABLE);
    for (size_t i = 0; i < lua_objlen(L, keys); i++) {
        lua_rawgeti(L, keys, (int)i + 1);
        bytes key = runtime_check_bytes(L, -1);
        if (out) {
            ARRAY_PUSH(w.keys, (buffer){0});
            buffer_append(&w.keys.items[i], key);
        }
        lua_pop(L, 1);
    }
    if (out) {
        w.path = memory_text(runtime_check_bytes(L, table - 1));
        w.destination = memory_text(bytes_of(destination));
        *out = w;
    }
    lua_settop(L, table);
}

static int set_webhooks(lua_State *L) {
    luaL_checktype(L, 1, LUA_TTABLE);
    for (lua_pushnil(L); lua_next(L, 1); lua_pop(L, 1))
        read_webhook(L, NULL);
    webhook_list list = {0};
    for (lua_pushnil(L); lua_next(L, 1); lua_pop(L, 1)) {
        ARRAY_PUSH(list, (webhook){0});
        read_webhook(L, &list.items[list.count - 1]);
    }
    http_configure(replace_webhooks, &list);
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
