// moonbean.native.postgres
#include "postgres/libpq.h"
#include "postgres/server.h"
#include "runtime/runtime.h"

static pg_server *check_server(lua_State *L) {
    return pg_server_named(luaL_checkstring(L, 1));
}

static int check_url(lua_State *L) {
    const char *url = luaL_checkstring(L, 1);
    fault f;
    if (!libpq_load(&f))
        return runtime_push_fault(L, &f);
    char *problem = NULL;
    PQconninfoOption *options = libpq.PQconninfoParse(url, &problem);
    // What it goes on to quote may be the password.
    if (!options)
        fault_set(&f, FAULT_INVALID, "%.*s", problem ? (int)strcspn(problem, ":\"\n") : 0, problem);
    libpq.PQconninfoFree(options);
    libpq.PQfreemem(problem);
    if (!options)
        return runtime_push_fault(L, &f);
    lua_pushboolean(L, true);
    return 1;
}

static int configure(lua_State *L) {
    pg_server *server = check_server(L);
    if (lua_isnoneornil(L, 2)) {
        pg_server_configure(server, NULL);
        return 0;
    }
    pg_settings settings = {
        .url = runtime_field_string(L, 2, "url", NULL),
        .user = runtime_field_string(L, 2, "user", NULL),
        .password = runtime_field_string(L, 2, "password", NULL),
        .database = runtime_field_string(L, 2, "database", NULL),
        .tls = runtime_field_boolean(L, 2, "tls", false),
        .ca = runtime_field_string(L, 2, "ca", NULL),
        .certificate = runtime_field_string(L, 2, "certificate", NULL),
        .key = runtime_field_string(L, 2, "key", NULL),
        .pool_size = (unsigned)runtime_field_number(L, 2, "poolSize", 1),
    };
    pg_server_configure(server, &settings);
    return 0;
}

static int status(lua_State *L) {
    pg_server_status status = pg_server_report(check_server(L));
    lua_newtable(L);
    runtime_set_number(L, "open", status.open);
    runtime_set_number(L, "inUse", status.in_use);
    if (status.trouble.code)
        runtime_set_bytes(L, "error", bytes_of(status.trouble.text));
    return 1;
}

static int stop_waiting(lua_State *L) {
    (void)L;
    pg_servers_stop_waiting();
    return 0;
}

int luaopen_postgres(lua_State *L) {
    static const luaL_Reg functions[] = {
        {"check_url", check_url},
        {"configure", configure},
        {"status", status},
        {"stop_waiting", stop_waiting},
        {NULL, NULL},
    };
    luaL_newlib(L, functions);
    return 1;
}
