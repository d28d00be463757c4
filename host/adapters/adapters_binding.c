// moonbean.native.adapters
#include "adapters/links.h"
#include "base/log.h"
#include "base/restart.h"
#include "postgres/schema.h"
#include "postgres/sends.h"
#include "runtime/runtime.h"

static const driver *const drivers[] = {
#ifdef MOONBEAN_HAS_KAFKA
    &kafka_driver,
#endif
#ifdef MOONBEAN_HAS_NATS
    &nats_driver,
#endif
    &files_driver, &nng_driver, &postgres_driver, &stomp_driver,
};

static const driver *load_driver(const char *name, fault *f) {
    for (size_t i = 0; i < COUNT_OF(drivers); i++)
        if (strcmp(drivers[i]->name, name) == 0)
            return !drivers[i]->load || drivers[i]->load(f) ? drivers[i] : NULL;
    fault_set(f, FAULT_NOT_FOUND, "this build of moonbean has no %s adapter", name);
    return NULL;
}

static int available(lua_State *L) {
    fault f;
    if (!load_driver(luaL_checkstring(L, 1), &f))
        return runtime_push_fault(L, &f);
    lua_pushboolean(L, true);
    return 1;
}

// Reads the table on top of the stack into a userdata, which it leaves above that table.
static void read_settings(lua_State *L, link_options *options) {
    int table = lua_gettop(L);
    luaL_checktype(L, table, LUA_TTABLE);
    size_t count = 0;
    for (lua_pushnil(L); lua_next(L, table); lua_pop(L, 1), count++)
        if (lua_type(L, -2) != LUA_TSTRING || lua_type(L, -1) != LUA_TSTRING)
            luaL_error(L, "settings: expected strings");
    options->settings = lua_newuserdata(L, count * sizeof(link_setting));
    for (lua_pushnil(L); lua_next(L, table); lua_pop(L, 1))
        options->settings[options->setting_count++] =
            (link_setting){lua_tostring(L, -2), lua_tostring(L, -1)};
}

static int check_name(lua_State *L) {
    bytes name = runtime_check_bytes(L, 1);
    const char *error = destination_name_error(name, lua_toboolean(L, 2));
    fault f;
    if (error && !fault_set(&f, FAULT_INVALID, "destination '%.*s' %s", BYTES_QUOTE(name), error))
        return runtime_push_fault(L, &f);
    lua_pushboolean(L, true);
    return 1;
}

static int postgres_schema(lua_State *L) {
    buffer script = {0};
    pg_schema_script(&script);
    runtime_push_bytes(L, buffer_bytes(&script));
    buffer_free(&script);
    return 1;
}

static int name_host(lua_State *L) {
    pg_sends_name_host(luaL_checkstring(L, 1));
    return 0;
}

static link_role read_role(lua_State *L, int table) {
    static const char *const roles[] = {"usual", "retry", "relay", "keeper", NULL};
    lua_getfield(L, table, "role");
    return (link_role)luaL_checkoption(L, -1, "usual", roles);
}

static int start(lua_State *L) {
    broker *b = runtime_check_handle(L, 1);
    luaL_checktype(L, 2, LUA_TTABLE);
    fault f;
    link_options options = {
        .driver = load_driver(runtime_field_string(L, 2, "adapter", ""), &f),
        .role = read_role(L, 2),
        .connection = runtime_field_string(L, 2, "connection", ""),
        .listener = runtime_field_string(L, 2, "listener", NULL),
        .destination = runtime_field_string(L, 2, "destination", NULL),
        .selector = runtime_field_string(L, 2, "selector", NULL),
    };
    if (options.driver && options.role == LINK_KEEPER)
        options.driver = &postgres_relay_driver;
    bool paused = runtime_field_boolean(L, 2, "paused", false);
    lua_getfield(L, 2, "settings");
    read_settings(L, &options);
    adapter_link *l = options.driver ? links_start(b, &options, paused, &f) : NULL;
    if (!l)
        return runtime_push_fault(L, &f);
    lua_pushlightuserdata(L, l);
    return 1;
}

static int quiesce(lua_State *L) {
    links_quiesce(runtime_check_handle(L, 1));
    return 0;
}

static int restart_if_stuck(lua_State *L) {
    (void)L;
    for (size_t i = 0; i < sizeof drivers / sizeof drivers[0]; i++) {
        if (drivers[i]->is_stuck && drivers[i]->is_stuck()) {
            log_error("the %s adapter's library is stuck in a close: restarting", drivers[i]->name);
            restart_now();
        }
    }
    return 0;
}

static int stop(lua_State *L) {
    links_stop(runtime_check_handle(L, 1));
    return 0;
}

static int pause_listener(lua_State *L) {
    links_pause(luaL_checkstring(L, 1), lua_toboolean(L, 2));
    return 0;
}

typedef struct {
    const adapter_link *link;
    link_state state;
    const char *trouble;
} row;

static const char *direction_of(const link_options *options) {
    if (options->role == LINK_USUAL)
        return options->listener ? "inbound" : "outbound";
    return options->role == LINK_RETRY ? "retry" : "relay";
}

static int append_row(lua_State *L) {
    static const char *const states[] = {"connecting", "connected", "disconnected", "paused"};
    const row *r = lua_touserdata(L, 2);
    const link_options *options = &r->link->options;
    const link_counters *counters = &r->link->counters;
    lua_newtable(L);
    runtime_set_bytes(L, "connection", bytes_of(options->connection));
    runtime_set_bytes(L, "adapter", bytes_of(options->driver->name));
    runtime_set_bytes(L, "direction", bytes_of(direction_of(options)));
    runtime_set_bytes(L, "listener", bytes_of(options->listener));
    runtime_set_bytes(L, "destination", bytes_of(options->destination));
    runtime_set_bytes(L, "state", bytes_of(states[r->state]));
    runtime_set_bytes(L, "lastError", bytes_of(r->trouble));
    runtime_set_number(L, "inFlight", (double)counters->in_flight);
    runtime_set_number(L, "received", (double)counters->received);
    runtime_set_number(L, "acknowledged", (double)counters->acknowledged);
    runtime_set_number(L, "skipped", (double)counters->skipped);
    runtime_set_number(L, "forwarded", (double)counters->forwarded);
    runtime_set_number(L, "rejected", (double)counters->rejected);
    runtime_set_number(L, "failures", (double)counters->failures);
    runtime_set_number(L, "lost", (double)counters->lost);
    runtime_set_bytes(L, "lastLoss", counters->lost ? bytes_of(r->link->last_loss.text) : NO_BYTES);
    lua_rawseti(L, 1, (int)lua_objlen(L, 1) + 1);
    return 0;
}

// The registry is locked, so an error is left on the stack, above append_row and the list.
static void visit(void *user, const adapter_link *l, link_state state, const char *trouble) {
    lua_State *L = user;
    if (lua_gettop(L) > 2)
        return;
    row r = {l, state, trouble};
    lua_pushvalue(L, 1);
    lua_pushvalue(L, 2);
    lua_pushlightuserdata(L, &r);
    lua_pcall(L, 2, 0, 0);
}

static int status(lua_State *L) {
    lua_settop(L, 0);
    lua_pushcfunction(L, append_row);
    lua_newtable(L);
    links_each(visit, L);
    return lua_gettop(L) > 2 ? lua_error(L) : 1;
}

int luaopen_adapters(lua_State *L) {
    static const luaL_Reg functions[] = {
        {"available", available},
        {"check_name", check_name},
        {"postgres_schema", postgres_schema},
        {"name_host", name_host},
        {"start", start},
        {"quiesce", quiesce},
        {"stop", stop},
        {"pause", pause_listener},
        {"status", status},
        {"restart_if_stuck", restart_if_stuck},
        {NULL, NULL},
    };
    luaL_newlib(L, functions);
    return 1;
}
