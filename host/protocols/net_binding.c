#include "access/access.h"
#include "base/memory.h"
#include "net/tls.h"
#include "protocols/nng/nng_server.h"
#include "protocols/stomp/stomp_server.h"
#include "runtime/runtime.h"

#define CONNECTIONS_DEFAULT 10000
#define STALL_DEFAULT_MS 30000

// Reads the user on top of the stack, and leaves its list of patterns there in its place.
static void read_user(lua_State *L, access_user *user) {
    static const char *const roles[] = {"producer", "consumer", "admin", NULL};
    int table = lua_gettop(L);
    user->name = runtime_field_string(L, table, "name", "");
    user->token = runtime_field_string(L, table, "token", "");
    lua_getfield(L, table, "role");
    user->role = (access_role)luaL_checkoption(L, table + 1, NULL, roles);
    lua_getfield(L, table, "destinations");
    user->destination_count = lua_objlen(L, table + 2);
    const char **patterns = lua_newuserdata(L, user->destination_count * sizeof *patterns);
    user->destinations = lua_istable(L, table + 2) ? patterns : NULL;
    for (size_t i = 0; user->destinations && i < user->destination_count; i++) {
        lua_rawgeti(L, table + 2, (int)i + 1);
        luaL_checktype(L, -1, LUA_TSTRING);
        patterns[i] = lua_tostring(L, -1);
        lua_pop(L, 1);
    }
    lua_replace(L, table);
    lua_settop(L, table);
}

// The result lives as long as what this leaves on the stack.
static access_user *read_users(lua_State *L, size_t *count) {
    lua_getfield(L, 1, "users");
    int list = lua_gettop(L);
    *count = lua_istable(L, list) ? lua_objlen(L, list) : 0;
    access_user *users = lua_newuserdata(L, *count * sizeof *users);
    lua_newtable(L);
    for (size_t i = 0; i < *count; i++) {
        lua_rawgeti(L, list, (int)i + 1);
        read_user(L, &users[i]);
        lua_rawseti(L, -2, (int)i + 1);
    }
    return users;
}

static int configure(lua_State *L) {
    luaL_checktype(L, 1, LUA_TTABLE);
    size_t count;
    const access_user *users = read_users(L, &count);
    fault f;
    SSL_CTX *context = NULL;
    lua_getfield(L, 1, "tls");
    if (lua_istable(L, -1)) {
        int tls = lua_gettop(L);
        const char *certificate = runtime_field_string(L, tls, "certificate", "");
        context = tls_read(certificate, runtime_field_string(L, tls, "key", ""), &f);
        if (!context)
            return runtime_push_fault(L, &f);
    }
    if (!access_replace(users, count, &f)) {
        SSL_CTX_free(context);
        return runtime_push_fault(L, &f);
    }
    if (context)
        tls_install(context);
    server_refresh_all();
    lua_pushboolean(L, true);
    return 1;
}

static int open_server(lua_State *L) {
    void *b = runtime_check_handle(L, 1);
    luaL_checktype(L, 2, LUA_TTABLE);
    bool stomp = strcmp(runtime_field_string(L, 2, "protocol", ""), "stomp") == 0;
    server_options options = {
        .url = runtime_field_string(L, 2, "url", ""),
        .max_connections =
            (size_t)runtime_field_number(L, 2, "maxConnections", CONNECTIONS_DEFAULT),
        .stall_ms = (int64_t)runtime_field_number(L, 2, "stallTimeoutMs", STALL_DEFAULT_MS),
    };
    fault f;
    server *s = server_open(stomp ? &stomp_server_protocol : &nng_server_protocol, b, &options, &f);
    if (!s)
        return runtime_push_fault(L, &f);
    lua_pushlightuserdata(L, s);
    lua_pushstring(L, server_url(s));
    return 2;
}

static int stop_server(lua_State *L) {
    server_stop(runtime_check_handle(L, 1));
    return 0;
}

static int close_server(lua_State *L) {
    server_close(runtime_check_handle(L, 1));
    return 0;
}

int luaopen_net(lua_State *L) {
    static const luaL_Reg functions[] = {{"configure", configure},
                                         {"open", open_server},
                                         {"stop", stop_server},
                                         {"close", close_server},
                                         {NULL, NULL}};
    luaL_newlib(L, functions);
    return 1;
}
