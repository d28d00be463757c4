// `ctx` itself: its parts, and the calls that decide a message's fate.
#include "base/clock.h"
#include "base/utf8.h"
#include "pool/lua_api/api.h"
#include "pool/lua_api/api_back_off.h"
#include "runtime/marshal.h"

#define SETTINGS_KEY "moonbean.settings"
#define LONGEST_NAP_MS (3600 * 1000)

static void get_part(lua_State *L, runner *r, int kind) {
    handle_push(L, r->call.instance, (handle_kind)kind);
}

static void get_settings(lua_State *L, runner *r, int unused) {
    (void)unused;
    lua_getfield(L, LUA_REGISTRYINDEX, SETTINGS_KEY);
    if (!lua_isnil(L, -1))
        return;
    bytes settings = r->call.instance->script->settings;
    if (settings.ptr)
        marshal_decode(L, settings);
    else
        lua_newtable(L);
    lua_pushvalue(L, -1);
    lua_setfield(L, LUA_REGISTRYINDEX, SETTINGS_KEY);
}

static verdict check_rejection(lua_State *L, const char *what) {
    lua_settop(L, 2);
    if (lua_istable(L, 2))
        luaL_callmeta(L, 2, "__tostring"); // an error that was caught
    bytes reason = api_check_string(L, -1, what);
    return (verdict){OUTCOME_REJECTED, .reason = reason.len ? reason : BYTES("rejected")};
}

static int ctx_reject(lua_State *L) {
    runner *r = api_enter(L, HANDLE_CTX);
    api_need_message(L, r, "ctx:reject");
    return api_end_call(L, r, check_rejection(L, "ctx:reject's reason"));
}

int api_reject_message(lua_State *L) {
    runner *r = api_enter(L, HANDLE_MESSAGE);
    verdict v = check_rejection(L, "message:reject's reason");
    if (!r->call.instance->batch.count)
        return api_end_call(L, r, v);
    delivery *d = handle_delivery(L, r);
    if (!d->rejection)
        d->rejection = memory_text(utf8_cut(v.reason, REASON_BYTES));
    return 0;
}

static int ctx_snooze(lua_State *L) {
    runner *r = api_enter(L, HANDLE_CTX);
    api_need_message(L, r, "ctx:snooze");
    int64_t delay_ms = api_check_duration(L, 2, "ctx:snooze");
    return api_end_call(L, r,
                        (verdict){OUTCOME_SNOOZED, BYTES(SNOOZE_REASON), .delay_ms = delay_ms});
}

static int ctx_set_rollback_only(lua_State *L) {
    runner *r = api_enter(L, HANDLE_CTX);
    if (!r->call.in_transaction)
        return luaL_error(
            L, "ctx:setRollbackOnly needs a transaction, and there is none to roll back");
    r->call.rollback_only = true;
    runner_trace(L, r, 0);
    return 0;
}

static void pass_time(const runner *r, int64_t duration_ms) {
    surroundings *outside = r->services->surroundings;
    if (outside) {
        outside->sleep(outside, duration_ms);
        return;
    }
    for (; duration_ms > 0; duration_ms -= LONGEST_NAP_MS)
        clock_sleep_ns((duration_ms < LONGEST_NAP_MS ? duration_ms : LONGEST_NAP_MS) * NS_PER_MS);
}

static int ctx_sleep(lua_State *L) {
    runner *r = api_enter(L, HANDLE_CTX);
    int64_t duration_ms = api_check_duration(L, 2, "ctx:sleep");
    api_block(L, r, "ctx:sleep");
    int64_t remaining_ms = watch_remaining_ms(&r->watch);
    watch_mark(&r->watch, WATCH_IN_HOST, 0);
    pass_time(r, duration_ms < remaining_ms ? duration_ms : remaining_ms);
    watch_mark(&r->watch, 0, WATCH_IN_HOST);
    if (duration_ms >= remaining_ms)
        watch_expire(&r->watch);
    return 0;
}

const handle_member api_ctx[] = {
    {"db", .get = get_part, HANDLE_DB},     {"log", .get = get_part, HANDLE_LOG},
    {"http", .get = get_part, HANDLE_HTTP}, {"settings", .get = get_settings},
    {"send", .method = api_send},           {"reply", .method = api_reply},
    {"schedule", .method = api_schedule},   {"cancel", .method = api_cancel},
    {"step", .method = api_step},           {"once", .method = api_once},
    {"forget", .method = api_forget},       {"transaction", .method = api_transaction},
    {"reject", .method = ctx_reject},       {"snooze", .method = ctx_snooze},
    {"backOff", .method = api_back_off},    {"setRollbackOnly", .method = ctx_set_rollback_only},
    {"sleep", .method = ctx_sleep},         {0},
};
