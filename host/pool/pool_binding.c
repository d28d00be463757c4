// moonbean.native.pool
#include "modules/json.h"
#include "modules/scratch.h"
#include "pool/pool.h"
#include "pool/scheduling/state.h"
#include "runtime/marshal.h"
#include "runtime/runtime.h"

#include <math.h>

#define LOAD_TIMEOUT_MS 5000
#define MEMORY_LIMIT_BYTES (128 << 20)
// Far beyond any real count, size or duration, and safe to multiply by a million.
#define LARGEST_NUMBER 4e12

static int push_result(lua_State *L, bool ok, const fault *f) {
    if (!ok)
        return runtime_push_fault(L, f);
    lua_pushboolean(L, true);
    return 1;
}

// Goes around each call that waits for listeners.
static void announce_wait(surroundings *outside, bool waits) {
    if (outside)
        outside->deployer_waits(outside, waits);
}

static int native_open(lua_State *L) {
    broker *b = runtime_check_handle(L, 1);
    if (lua_isnoneornil(L, 2)) {
        lua_settop(L, 1);
        lua_newtable(L);
    }
    luaL_checktype(L, 2, LUA_TTABLE);
    pool_options options = {.crash_file = runtime_field_string(L, 2, "crashFile", NULL)};
    lua_getfield(L, 2, "surroundings");
    options.surroundings = lua_touserdata(L, -1);
    lua_pushlightuserdata(L, pool_open(b, &options));
    return 1;
}

static int wind_down(lua_State *L, void (*step)(pool *)) {
    pool *p = runtime_check_handle(L, 1);
    surroundings *outside = pool_surroundings(p);
    announce_wait(outside, true);
    step(p);
    announce_wait(outside, false);
    return 0;
}

static int native_stop(lua_State *L) {
    return wind_down(L, pool_stop);
}

static int native_close(lua_State *L) {
    return wind_down(L, pool_close);
}

static bytes keep_top(lua_State *L, script *s) {
    return script_keep(s, runtime_check_bytes(L, -1));
}

// The text of a field of the table at `index`, or an absent string.
static bytes keep_field(lua_State *L, script *s, int index, const char *key) {
    lua_getfield(L, index, key);
    bytes text = lua_isnil(L, -1) ? NO_BYTES : keep_top(L, s);
    lua_pop(L, 1);
    return text;
}

static bytes keep_required(lua_State *L, script *s, int index, const char *key) {
    bytes text = keep_field(L, s, index, key);
    if (!text.ptr)
        luaL_error(L, "%s: expected a string", key);
    return text;
}

static int64_t read_count(lua_State *L, int index, const char *key, double otherwise) {
    return (int64_t)fmax(0, fmin(runtime_field_number(L, index, key, otherwise), LARGEST_NUMBER));
}

// Pushes the field, or an empty table for nil, and then the nil that starts lua_next.
static void begin_entries(lua_State *L, int index, const char *key) {
    lua_getfield(L, index, key);
    if (!lua_istable(L, -1)) {
        lua_pop(L, 1);
        lua_newtable(L);
    }
    lua_pushnil(L);
}

static bytes keep_key(lua_State *L, script *s) {
    lua_pushvalue(L, -2);
    bytes key = keep_top(L, s);
    lua_pop(L, 1);
    return key;
}

static source_file keep_source(lua_State *L, script *s, int index, const char *module) {
    return (source_file){module, keep_required(L, s, index, "path").ptr,
                         keep_required(L, s, index, "source")};
}

static int native_load(lua_State *L) {
    luaL_checktype(L, 1, LUA_TTABLE);
    buffer *description = scratch_push(L);
    script *s = NEW(script);
    s->main = keep_source(L, s, 1, NULL);
    s->load_timeout_ms = read_count(L, 1, "timeoutMs", LOAD_TIMEOUT_MS);
    s->memory_limit_bytes = (size_t)read_count(L, 1, "memoryLimitBytes", MEMORY_LIMIT_BYTES);
    for (begin_entries(L, 1, "libs"); lua_next(L, -2); lua_pop(L, 1))
        ARRAY_PUSH(s->libs, keep_source(L, s, lua_gettop(L), keep_key(L, s).ptr));
    fault f;
    if (!pool_load(s, description, &f)) {
        pool_discard(s);
        return runtime_push_fault(L, &f);
    }
    lua_pushlightuserdata(L, s);
    marshal_decode(L, buffer_bytes(description));
    buffer_free(description);
    return 2;
}

static int native_discard(lua_State *L) {
    pool_discard(runtime_check_handle(L, 1));
    return 0;
}

static limit_policy read_limits(lua_State *L, int index, script *s) {
    lua_getfield(L, index, "limits");
    int top = lua_gettop(L);
    if (!lua_istable(L, top))
        return (limit_policy){0};
    return (limit_policy){
        .rate_calls = runtime_field_number(L, top, "rateCalls", 0),
        .rate_period_ms = read_count(L, top, "ratePeriodMs", 0),
        .rate_burst = (unsigned)read_count(L, top, "rateBurst", 1),
        .key = keep_field(L, s, top, "key").ptr,
        .calls_per_key = (unsigned)read_count(L, top, "callsPerKey", 0),
        .breaker_failures = (unsigned)read_count(L, top, "breakerFailures", 0),
        .breaker_pause_ms = read_count(L, top, "breakerPauseMs", 0),
    };
}

static void read_consumer(lua_State *L, int index, script *s) {
    retry_policy usual = RETRY_DEFAULTS;
    s->consumer = (consumer_options){
        .name = keep_required(L, s, index, "name").ptr,
        .destination = keep_required(L, s, index, "destination").ptr,
        .selector = keep_field(L, s, index, "selector").ptr,
        .subscription = keep_field(L, s, index, "subscription").ptr,
        .durable = runtime_field_boolean(L, index, "durable", false),
        .shared = runtime_field_boolean(L, index, "shared", false),
        .dead_letter_queue = keep_field(L, s, index, "deadLetterQueue").ptr,
        .limits = read_limits(L, index, s),
        .retry.max_deliveries = (unsigned)fmin(
            (double)read_count(L, index, "maxDeliveries", usual.max_deliveries), INT32_MAX),
        .retry.delay_ms = read_count(L, index, "redeliveryDelayMs", (double)usual.delay_ms),
        .retry.max_delay_ms =
            read_count(L, index, "maxRedeliveryDelayMs", (double)usual.max_delay_ms),
        .retry.multiplier =
            runtime_field_number(L, index, "redeliveryMultiplier", usual.multiplier),
        .batch.size = (size_t)read_count(L, index, "batchSize", 0),
        .batch.wait_ms = read_count(L, index, "batchWaitMs", 0),
        .batch.key = keep_field(L, s, index, "batchKey").ptr,
    };
}

static void read_data_source(lua_State *L, int index, script *s) {
    static const char *const levels[] = {"serializable", "repeatable read", "read committed", NULL};
    const char *name = runtime_field_string(L, index, "dataSource", NULL);
    if (!name)
        return;
    s->server = pg_server_named(name);
    lua_getfield(L, index, "isolation");
    s->isolation = (pg_isolation)luaL_checkoption(L, -1, levels[0], levels);
    s->waiting = runtime_field_boolean(L, index, "waiting", false);
    s->writer_timeout_ms = INT64_MAX;
}

static void read_deployment(lua_State *L, int index, script *s) {
    static const char *const modes[] = {"REQUIRED", "NOT_SUPPORTED", "BEAN", NULL};
    read_consumer(L, index, s);
    const char *identity = keep_field(L, s, index, "identity").ptr;
    s->identity = identity ? identity : s->consumer.name;
    s->consumer.holder = strtoll(runtime_field_string(L, index, "holder", "0"), NULL, 10);
    lua_getfield(L, index, "transaction");
    s->transaction = (transaction_mode)luaL_checkoption(L, -1, NULL, modes);
    s->max_session = (unsigned)read_count(L, index, "maxSession", 0);
    s->timeout_ms = read_count(L, index, "timeoutMs", 0);
    s->writer_timeout_ms = read_count(L, index, "writerTimeoutMs", 0);
    s->memory_limit_bytes = (size_t)read_count(L, index, "memoryLimitBytes", 0);
    read_data_source(L, index, s);
    s->jit = runtime_field_boolean(L, index, "jit", false);
    s->reply_connection = keep_field(L, s, index, "replyConnection").ptr;
    s->outgoing = keep_field(L, s, index, "outgoing").ptr;
    s->outgoing_connection = keep_field(L, s, index, "outgoingConnection").ptr;
    for (begin_entries(L, index, "migrations"); lua_next(L, -2); lua_pop(L, 1))
        ARRAY_PUSH(s->migrations, (migration_script){keep_key(L, s), keep_top(L, s)});
    for (begin_entries(L, index, "connections"); lua_next(L, -2); lua_pop(L, 1))
        ARRAY_PUSH(s->connections, keep_top(L, s).ptr);
    lua_getfield(L, index, "settings");
    if (!lua_isnil(L, -1))
        s->settings = script_keep(s, marshal_encode(L));
}

static int native_deploy(lua_State *L) {
    pool *p = runtime_check_handle(L, 1);
    script *s = runtime_check_handle(L, 2);
    luaL_checktype(L, 3, LUA_TTABLE);
    read_deployment(L, 3, s);
    fault f;
    bool paused = runtime_field_boolean(L, 3, "paused", false);
    announce_wait(pool_surroundings(p), true);
    bool deployed = pool_deploy(p, s, paused, &f);
    announce_wait(pool_surroundings(p), false);
    return push_result(L, deployed, &f);
}

static int native_undeploy(lua_State *L) {
    pool *p = runtime_check_handle(L, 1);
    const char *name = luaL_checkstring(L, 2);
    fault f;
    announce_wait(pool_surroundings(p), true);
    bool removed = pool_undeploy(p, name, &f);
    announce_wait(pool_surroundings(p), false);
    return push_result(L, removed, &f);
}

static int set_paused(lua_State *L, bool paused) {
    fault f;
    return push_result(
        L, pool_pause(runtime_check_handle(L, 1), luaL_checkstring(L, 2), paused, &f), &f);
}

static int native_pause(lua_State *L) {
    return set_paused(L, true);
}

static int native_resume(lua_State *L) {
    return set_paused(L, false);
}

// Nothing may raise while the pool is locked, so each status is first copied, followed by its
// texts.
static void copy_status(const listener_status *status, void *user) {
    buffer_append(user, (bytes){(const char *)status, sizeof *status});
    buffer_append(user, status->name);
    buffer_append(user, status->path);
    buffer_append(user, status->destination);
    buffer_append(user, status->last_error);
}

static void set_copied(lua_State *L, const char *key, bytes original, bytes *copies) {
    if (original.len)
        runtime_set_bytes(L, key, (bytes){copies->ptr, original.len});
    *copies = bytes_after(*copies, original.len);
}

static void set_data_source(lua_State *L, const listener_status *status) {
    pg_server_status server = pg_server_report(status->server);
    runtime_set_bytes(L, "dataSource", bytes_of(pg_server_name(status->server)));
    runtime_set_number(L, "dataSourceConnections", server.open);
    runtime_set_number(L, "dataSourceConnectionsInUse", server.in_use);
    runtime_set_number(L, "commits", (double)status->tally.commits);
    runtime_set_number(L, "conflicts", (double)status->tally.conflicts);
    runtime_set_number(L, "repeatsSkipped", (double)status->tally.repeats);
    if (!status->trouble.code)
        return;
    runtime_set_bytes(L, "dataSourceDown", bytes_of(status->trouble.text));
    runtime_set_number(L, "dataSourceRetryTime", (double)status->retry_ms);
}

static void push_status(lua_State *L, bytes *copies) {
    listener_status status;
    memcpy(&status, copies->ptr, sizeof status);
    *copies = bytes_after(*copies, sizeof status);
    lua_newtable(L);
    set_copied(L, "name", status.name, copies);
    set_copied(L, "path", status.path, copies);
    set_copied(L, "destination", status.destination, copies);
    set_copied(L, "lastError", status.last_error, copies);
    if (status.last_error.len)
        runtime_set_number(L, "lastErrorTime", (double)status.last_error_ms);
    runtime_set_bytes(L, "state", bytes_of(status.state));
    runtime_set_number(L, "instances", status.instances);
    runtime_set_number(L, "busy", status.busy);
    runtime_set_number(L, "abandoned", status.strays);
    runtime_set_boolean(L, "tooManyAbandoned", status.strays >= MOST_STRAYS);
    runtime_set_number(L, "maxSession", status.max_session);
    runtime_set_number(L, "acknowledged", (double)status.tally.acknowledged);
    runtime_set_number(L, "failed", (double)status.tally.failed);
    runtime_set_number(L, "deadLettered", (double)status.tally.dead_lettered);
    runtime_set_number(L, "snoozed", (double)status.tally.snoozed);
    runtime_set_histogram(L, "handlerTime", &status.tally.handler_time);
    if (status.server)
        set_data_source(L, &status);
}

static int native_status(lua_State *L) {
    pool *p = runtime_check_handle(L, 1);
    buffer *copied = scratch_push(L);
    pool_read_status(p, copy_status, copied);
    lua_newtable(L);
    json_mark_array(L);
    bytes copies = buffer_bytes(copied);
    for (int index = 1; copies.len; index++) {
        push_status(L, &copies);
        lua_rawseti(L, -2, index);
    }
    buffer_free(copied);
    return 1;
}

static int native_await_idle(lua_State *L) {
    pool *p = runtime_check_handle(L, 1);
    int64_t timeout_ms = (int64_t)fmin(luaL_checknumber(L, 2), LARGEST_NUMBER);
    announce_wait(pool_surroundings(p), true);
    bool idle = pool_await_idle(p, timeout_ms);
    announce_wait(pool_surroundings(p), false);
    lua_pushboolean(L, idle);
    return 1;
}

int luaopen_pool(lua_State *L) {
    static const luaL_Reg functions[] = {
        {"open", native_open},
        {"stop", native_stop},
        {"close", native_close},
        {"load", native_load},
        {"discard", native_discard},
        {"deploy", native_deploy},
        {"undeploy", native_undeploy},
        {"pause", native_pause},
        {"resume", native_resume},
        {"status", native_status},
        {"await_idle", native_await_idle},
        {NULL, NULL},
    };
    luaL_newlib(L, functions);
    return 1;
}
