// `ctx:send` and `ctx:reply`, and the timers, which are sends that can be taken back.
#include "message/destination.h"
#include "message/header.h"
#include "pool/lua_api/api.h"
#include "runtime/int64.h"
#include "runtime/runtime.h"
#include "transaction/flow.h"

#include <stdio.h>
#include <strings.h>

enum { BODY = 3, OPTIONS };

static void route_outside(draft *d, const char *connection) {
    char route[DESTINATION_SIZE];
    snprintf(route, sizeof route, OUTBOUND_PREFIX "%s", connection);
    draft_field(d, FIELD_ROUTE, bytes_of(route));
}

// Each of these takes its value from the top of the stack.

static void set_field(lua_State *L, runner *r, const char *name, int id) {
    int64_to_text(L, -1);
    draft_field(&r->draft, (field)id, api_check_string(L, -1, name));
}

static value check_property(lua_State *L, const char *name) {
    value v = {.type = VALUE_INTEGER};
    if (lua_type(L, -1) == LUA_TSTRING)
        return (value){VALUE_STRING, .text = runtime_check_bytes(L, -1)};
    if (lua_isboolean(L, -1))
        return (value){VALUE_BOOLEAN, .boolean = lua_toboolean(L, -1)};
    if (int64_read(L, -1, &v.integer))
        return v;
    if (lua_type(L, -1) == LUA_TYPE_CDATA && int64_to_text(L, -1)) // beyond a property's integers
        return (value){VALUE_STRING, .text = runtime_check_bytes(L, -1)};
    if (lua_type(L, -1) != LUA_TNUMBER)
        luaL_error(L, "property '%s': expected a string, number, int64_t or boolean, got %s", name,
                   luaL_typename(L, -1));
    return (value){VALUE_DOUBLE, .real = lua_tonumber(L, -1)};
}

static void set_properties(lua_State *L, runner *r, const char *name, int unused) {
    (void)unused;
    if (!lua_istable(L, -1))
        luaL_error(L, "%s: expected a table, got %s", name, luaL_typename(L, -1));
    for (lua_pushnil(L); lua_next(L, -2); lua_pop(L, 1)) {
        bytes key = api_check_string(L, -2, "a property's name");
        if (key.len == 0)
            luaL_error(L, "a property's name cannot be empty");
        draft_property(&r->draft, key, check_property(L, key.ptr));
    }
}

static void set_priority(lua_State *L, runner *r, const char *name, int unused) {
    (void)unused;
    int64_t priority;
    if (!int64_read(L, -1, &priority) || priority < 0 || priority >= PRIORITY_COUNT)
        luaL_error(L, "%s: expected a whole number from 0 to 9", name);
    r->draft.priority = (int)priority;
}

static void set_duration(lua_State *L, runner *r, const char *name, int is_delay) {
    *(is_delay ? &r->draft.delay_ms : &r->draft.ttl_ms) = api_check_duration(L, -1, name);
}

static void set_mode(lua_State *L, runner *r, const char *name, int unused) {
    (void)unused;
    const char *mode = api_check_string(L, -1, name).ptr;
    r->draft.persistent = strcasecmp(mode, "PERSISTENT") == 0;
    if (!r->draft.persistent && strcasecmp(mode, "NON_PERSISTENT") != 0)
        luaL_error(L, "%s: expected PERSISTENT or NON_PERSISTENT, got '%s'", name, mode);
}

static void set_connection(lua_State *L, runner *r, const char *name, int unused) {
    (void)unused;
    bytes wanted = api_check_string(L, -1, name);
    const script *s = r->call.instance->script;
    for (size_t i = 0; i < s->connections.count; i++) {
        if (bytes_equal(wanted, bytes_of(s->connections.items[i]))) {
            route_outside(&r->draft, wanted.ptr);
            return;
        }
    }
    luaL_error(L, "%s: the configuration has no connection named '%s'", name, wanted.ptr);
}

static const struct {
    const char *name;
    void (*set)(lua_State *L, runner *r, const char *name, int detail);
    int detail;
} options[] = {
    {"properties", set_properties, 0},
    {HEADER_LUA(HEADER_PRIORITY), set_priority, 0},
    {HEADER_LUA(HEADER_TTL), set_duration, false},
    {HEADER_LUA(HEADER_DELAY), set_duration, true},
    {HEADER_LUA(HEADER_PERSISTENT), set_mode, 0},
    {HEADER_LUA(FIELD_CORRELATION_ID), set_field, FIELD_CORRELATION_ID},
    {HEADER_LUA(FIELD_REPLY_TO), set_field, FIELD_REPLY_TO},
    {HEADER_LUA(FIELD_TYPE), set_field, FIELD_TYPE},
    {HEADER_LUA(FIELD_CONTENT_TYPE), set_field, FIELD_CONTENT_TYPE},
    {HEADER_LUA(FIELD_GROUP_ID), set_field, FIELD_GROUP_ID},
    {HEADER_LUA(FIELD_DEDUP_ID), set_field, FIELD_DEDUP_ID},
    {"connection", set_connection, 0},
};

static int refuse_option(lua_State *L, const char *name) {
    lua_pushfstring(L, "unknown option '%s'; the options are %s", name, options[0].name);
    for (size_t i = 1; i < COUNT_OF(options); i++)
        lua_pushfstring(L, "%s, %s", lua_tostring(L, -1), options[i].name);
    return luaL_error(L, "%s", lua_tostring(L, -1));
}

static void begin_draft(lua_State *L, runner *r) {
    draft_begin(&r->draft);
    if (lua_isnoneornil(L, OPTIONS))
        return;
    if (!lua_istable(L, OPTIONS))
        luaL_error(L, "the options: expected a table, got %s", luaL_typename(L, OPTIONS));
    for (lua_pushnil(L); lua_next(L, OPTIONS); lua_pop(L, 1)) {
        const char *name = api_check_string(L, -2, "an option's name").ptr;
        size_t i = 0;
        while (i < COUNT_OF(options) && strcmp(options[i].name, name) != 0)
            i++;
        if (i == COUNT_OF(options))
            refuse_option(L, name);
        options[i].set(L, r, name, options[i].detail);
    }
}

// An outside system has its own rules for names.
static bool set_destination(draft *d, bytes destination, fault *f) {
    if (!(d->fields_present >> FIELD_ROUTE & 1))
        return draft_destination(d, destination, f);
    if (destination.len == 0 || memchr(destination.ptr, 0, destination.len))
        return fault_set(f, FAULT_INVALID, "the destination cannot be empty or hold a NUL byte");
    draft_field(d, FIELD_DESTINATION, destination);
    return true;
}

static void check_may_send(lua_State *L, const runner *r, const char *method) {
    api_refuse_in_step(L, r, method);
    if (r->call.transaction_lost)
        luaL_error(L, "%s: the database has rolled back this transaction", method);
}

// The caller's new message.
static message *finish_draft(lua_State *L, runner *r, bytes destination, const char *method) {
    check_may_send(L, r, method);
    bytes body = lua_isnoneornil(L, BODY) ? BYTES("") : api_check_body(L, r, BODY, "the body");
    if (lua_istable(L, BODY))
        draft_field(&r->draft, FIELD_CONTENT_TYPE, BYTES("application/json"));
    fault f;
    message *m =
        set_destination(&r->draft, destination, &f) ? draft_finish(&r->draft, body, &f) : NULL;
    if (!m)
        luaL_error(L, "%s: %s", method, f.text);
    return m;
}

static int send_draft(lua_State *L, runner *r, bytes destination, const char *method) {
    fault f;
    if (!transaction_send(&r->transaction, finish_draft(L, r, destination, method), &f))
        return luaL_error(L, "%s: %s", method, f.text);
    api_autocommit(L, r);
    return 0;
}

int api_send(lua_State *L) {
    runner *r = api_enter(L, HANDLE_CTX);
    bytes destination = api_check_string(L, 2, "ctx:send's destination");
    begin_draft(L, r);
    return send_draft(L, r, destination, "ctx:send");
}

int api_reply(lua_State *L) {
    runner *r = api_enter(L, HANDLE_CTX);
    const message *request = api_need_message(L, r, "ctx:reply");
    if (r->call.instance->batch.count)
        return luaL_error(L, "ctx:reply works only in onMessage: send to each message's replyTo");
    if (!message_has(request, FIELD_REPLY_TO))
        return luaL_error(L, "ctx:reply: the message has no replyTo");
    lua_pushnil(L);
    lua_insert(L, 2); // the arguments now lie as ctx:send's do
    begin_draft(L, r);
    if (r->call.instance->script->reply_connection)
        route_outside(&r->draft, r->call.instance->script->reply_connection);
    char id[MESSAGE_ID_SIZE];
    // The first of these that is present counts.
    draft_field(&r->draft, FIELD_CORRELATION_ID, message_field(request, FIELD_CORRELATION_ID));
    draft_field(&r->draft, FIELD_CORRELATION_ID, message_field(request, FIELD_PRODUCER_ID));
    draft_field(&r->draft, FIELD_CORRELATION_ID, message_id_text(request, id));
    return send_draft(L, r, message_field(request, FIELD_REPLY_TO), "ctx:reply");
}

// Returns false if it was to commit by itself, and has met a conflict.
static bool set_timer(lua_State *L, runner *r, bytes key, message *m, int64_t delay_ms,
                      const char *method) {
    fault f;
    if (!flow_set_timer(&r->transaction, key, m, delay_ms, &f))
        luaL_error(L, "%s: %s", method, f.text);
    return api_try_autocommit(L, r);
}

int api_schedule(lua_State *L) {
    runner *r = api_enter(L, HANDLE_CTX);
    lua_settop(L, OPTIONS + 2);
    bytes key = api_check_name(L, 2, "ctx:schedule's key");
    int64_t delay_ms = api_check_duration(L, 3, "ctx:schedule's delay");
    bytes destination = api_check_string(L, 4, "ctx:schedule's destination");
    lua_pushvalue(L, 2);
    lua_remove(L, 2);
    lua_remove(L, 2); // the arguments now lie as ctx:send's do, and the key follows them
    begin_draft(L, r);
    if (r->draft.delay_ms)
        return luaL_error(L, "ctx:schedule takes no deliveryDelay: the delay comes after the key");
    draft_field(&r->draft, FIELD_TIMER_KEY, key);
    const char *method = "ctx:schedule";
    while (!set_timer(L, r, key, finish_draft(L, r, destination, method), delay_ms, method))
        api_enter(L, HANDLE_CTX);
    return 0;
}

int api_cancel(lua_State *L) {
    runner *r = api_enter(L, HANDLE_CTX);
    lua_settop(L, 2);
    bytes key = api_check_name(L, 2, "ctx:cancel's key");
    check_may_send(L, r, "ctx:cancel");
    while (!set_timer(L, r, key, NULL, 0, "ctx:cancel"))
        api_enter(L, HANDLE_CTX);
    return 0;
}
