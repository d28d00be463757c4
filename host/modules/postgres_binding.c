// moonbean.native.postgres
#include "modules/lua_statement.h"
#include "postgres/errand.h"
#include "postgres/libpq.h"
#include "postgres/listener_sql.h"
#include "postgres/preparation.h"
#include "runtime/runtime.h"

#define PREPARATION_TYPE "moonbean.Preparation"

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
    runtime_set_boolean(L, "reached", status.reached);
    if (status.trouble.code)
        runtime_set_bytes(L, "error", bytes_of(status.trouble.text));
    return 1;
}

static int prepare(lua_State *L) {
    pg_server *server = check_server(L);
    int64_t timeout_ms = (int64_t)luaL_checknumber(L, 2);
    int top = lua_gettop(L);
    for (int index = 3; index <= top; index++)
        runtime_check_bytes(L, index);
    pg_preparation **handle = lua_newuserdata(L, sizeof(pg_preparation *));
    *handle = NULL;
    luaL_setmetatable(L, PREPARATION_TYPE);
    pg_preparation *p = pg_preparation_new(server, timeout_ms);
    for (int index = 3; index < top; index += 2)
        pg_preparation_add(p, runtime_check_bytes(L, index), runtime_check_bytes(L, index + 1));
    // Without a thread it is as good as failed, and `outcome` says so.
    if (pg_preparation_start(p, &(fault){0}))
        *handle = p;
    return 1;
}

static int read_outcome(lua_State *L) {
    pg_preparation **handle = luaL_checkudata(L, 1, PREPARATION_TYPE);
    static const fault no_thread = {FAULT_UNAVAILABLE, "cannot start a thread"};
    const fault *f = *handle ? pg_preparation_outcome(*handle, lua_toboolean(L, 2)) : &no_thread;
    if (!f)
        return 0;
    lua_pushboolean(L, !f->code);
    if (!f->code)
        return 1;
    lua_pushstring(L, f->text);
    lua_pushstring(L, fault_name(f->code));
    return 3;
}

static int drop(lua_State *L) {
    pg_preparation **handle = luaL_checkudata(L, 1, PREPARATION_TYPE);
    if (*handle)
        pg_preparation_drop(*handle);
    *handle = NULL;
    return 0;
}

static int push_error(lua_State *L, const pg_error *e) {
    fault f;
    pg_error_fault(e, &f);
    return runtime_push_fault(L, &f);
}

static int execute(lua_State *L) {
    const char *sql = luaL_checkstring(L, 2);
    pg_error e;
    pg_connection *c = pg_take(check_server(L), PG_FOR_READING, NULL, &e);
    pg_rows *rows = c ? pg_query(c, sql, PG_NO_VALUES, &e) : NULL;
    pg_release(c);
    if (!rows)
        return push_error(L, &e);
    lua_newtable(L);
    for (int row = 0; row < pg_row_count(rows); row++) {
        lua_newtable(L);
        for (int column = 0; column < libpq.PQnfields(rows); column++) {
            runtime_push_bytes(L, pg_bytes(rows, row, column));
            lua_rawseti(L, -2, column + 1);
        }
        lua_rawseti(L, -2, row + 1);
    }
    pg_rows_free(rows);
    return 1;
}

// Only the allocator can raise here, and the test kit's state has no limit.
static int run(lua_State *L, statement_shape shape) {
    pg_server *server = check_server(L);
    statement_error error;
    lua_statement call;
    lua_statement_begin(L, 2, &call, &(statement){.shape = shape, .error = &error});
    pg_error e;
    pg_connection *c = pg_take(server, PG_FOR_WRITING, NULL, &e);
    if (!c)
        return push_error(L, &e);
    pg_begin(c, PG_READ_COMMITTED);
    bool ran = pg_listener_run(c, &call.statement, &e) && pg_commit(c, &e);
    pg_rollback(c);
    pg_release(c);
    return ran ? lua_statement_finish(&call) : push_error(L, &e);
}

static int query(lua_State *L) {
    return run(L, SHAPE_ROWS);
}

static int exec(lua_State *L) {
    return run(L, SHAPE_CHANGES);
}

static int limit_waits(lua_State *L) {
    pg_hurry_thread(luaL_optinteger(L, 1, 0));
    return 0;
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
        {"prepare", prepare},
        {"outcome", read_outcome},
        {"drop", drop},
        {"execute", execute},
        {"query", query},
        {"exec", exec},
        {"limit_waits", limit_waits},
        {"stop_waiting", stop_waiting},
        {NULL, NULL},
    };
    luaL_newmetatable(L, PREPARATION_TYPE);
    lua_pushcfunction(L, drop);
    lua_setfield(L, -2, "__gc");
    luaL_newlib(L, functions);
    return 1;
}
