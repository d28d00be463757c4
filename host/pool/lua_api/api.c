#include "pool/lua_api/api.h"

#include "base/clock.h"
#include "base/limit.h"
#include "modules/json.h"
#include "runtime/int64.h"
#include "runtime/marshal.h"
#include "runtime/runtime.h"
#include "transaction/flow.h"

#include <math.h>

#define SHORTAGE_DELAY_MS 250
// Thousands of years, and far from overflowing.
#define LONGEST_MS 1e15

static int raise_ended(lua_State *L, const runner *r) {
    lua_pushliteral(L, "the call has ended: ");
    runtime_push_bytes(L, buffer_bytes(&r->reason));
    lua_concat(L, 2);
    return lua_error(L);
}

runner *api_enter(lua_State *L, handle_kind kind) {
    runner *r = handle_check(L, kind);
    if (r->call.ended)
        raise_ended(L, r);
    if (transaction_in_statement(&r->transaction))
        luaL_error(L, "ctx cannot be used from a finalizer, or after an error in one");
    // Compiled code sees the hook only at the start of a trace or a loop.
    if (r->watch.stop || r->call.exhausted)
        luaL_error(L, "the call has been stopped");
    return r;
}

const message *api_need_message(lua_State *L, const runner *r, const char *method) {
    if (r->transaction.delivery)
        return r->transaction.delivery->message;
    luaL_error(L, "%s needs a message, so it works only in onMessage", method);
    return NULL;
}

int api_end_call(lua_State *L, runner *r, verdict v) {
    r->call.ended = true;
    r->call.verdict = v;
    runner_set_reason(r, v.reason);
    if (v.outcome == OUTCOME_FAILED || v.outcome == OUTCOME_REJECTED)
        runner_trace(L, r, 0);
    return raise_ended(L, r);
}

int api_excuse_call(lua_State *L, runner *r, const fault *f) {
    return api_end_call(L, r, (verdict){OUTCOME_RETURNED, .reason = bytes_of(f->text)});
}

int api_postpone_call(lua_State *L, runner *r, const char *reason) {
    return api_end_call(
        L, r,
        (verdict){OUTCOME_SNOOZED, .reason = bytes_of(reason), .delay_ms = SHORTAGE_DELAY_MS});
}

void api_refuse_in_step(lua_State *L, const runner *r, const char *what) {
    if (r->call.in_step)
        luaL_error(L,
                   "%s cannot be used inside ctx:step, whose function a redelivery skips. Return "
                   "what it needs, and use it after the step; ctx.db:peek may be used inside",
                   what);
}

void api_take_writer(lua_State *L, runner *r) {
    if (r->transaction.writing)
        return;
    api_refuse_in_step(L, r, "ctx.db, ctx:once or ctx:forget");
    // Those who have a server's connections for writing may be waiting for one to read on.
    if (r->transaction.source)
        api_free_readers(r);
    if (r->times_first_write && !r->call.first_write_ns)
        r->call.first_write_ns = clock_monotonic_ns();
    fault f;
    watch_mark(&r->watch, WATCH_QUEUED, 0);
    bool taken = transaction_write(&r->transaction, &f);
    watch_mark(&r->watch, taken ? WATCH_WRITER : 0, WATCH_QUEUED);
    if (!taken)
        api_excuse_call(L, r, &f);
}

static void announce_wait(runner *r) {
    if (r->blocks && !r->call.blocked)
        r->blocks(r);
    r->call.blocked = true;
}

static void mark_queued(transaction *t, bool waiting) {
    watch_mark(&CONTAINER_OF(t, runner, transaction)->watch, waiting ? WATCH_QUEUED : 0,
               waiting ? 0 : WATCH_QUEUED);
}

bool api_try_autocommit(lua_State *L, runner *r) {
    if (r->call.in_transaction)
        return true;
    announce_wait(r);
    api_take_writer(L, r);
    watch_mark(&r->watch, WATCH_IN_HOST, WATCH_WRITER);
    fault f;
    r->transaction.queues = mark_queued;
    r->transaction.commit_error.code = NULL;
    bool committed = transaction_commit(&r->transaction, &f);
    watch_mark(&r->watch, 0, WATCH_IN_HOST);
    if (!committed && f.code == FAULT_INVALID && r->transaction.commit_error.code)
        api_raise_sql_error(L, &r->transaction.commit_error, f.text);
    if (!committed && f.code == FAULT_INVALID)
        handle_raise(L, ERROR_FOREIGN_KEY, f.text);
    if (!committed && f.code == FAULT_TOO_LARGE)
        luaL_error(L, "%s", f.text);
    if (!committed && !transaction_take_conflict(&r->transaction))
        api_excuse_call(L, r, &f);
    return committed;
}

void api_autocommit(lua_State *L, runner *r) {
    if (!api_try_autocommit(L, r))
        api_excuse_call(L, r, &(fault){FAULT_CONFLICT, "it conflicted with another transaction"});
}

void api_await_durable(lua_State *L, runner *r) {
    if (r->call.durable || !r->transaction.delivery)
        return;
    fault f;
    watch_mark(&r->watch, WATCH_QUEUED, 0);
    r->call.durable = transaction_await_durable(&r->transaction, &f);
    watch_mark(&r->watch, 0, WATCH_QUEUED);
    if (!r->call.durable)
        api_excuse_call(L, r, &f);
}

void api_block(lua_State *L, runner *r, const char *method) {
    if (r->transaction.writing)
        luaL_error(L,
                   "%s would block while this call holds the database's writer, and every commit "
                   "would wait. Call it before the first ctx.db call or ctx:once, read with "
                   "ctx.db:peek, or use transactionManagement = \"BEAN\" and call it outside "
                   "ctx:transaction",
                   method);
    announce_wait(r);
    api_free_readers(r);
    api_await_durable(L, r);
    r->transaction.acted_outside = true;
}

void api_open_peek(lua_State *L, runner *r, bytes text) {
    api_free_readers(r);
    // The work that sent this message, or that came before it in order, must be visible.
    if (!r->transaction.writing)
        api_await_durable(L, r);
    fault f;
    watch_mark(&r->watch, WATCH_QUEUED, 0);
    bool opened = transaction_open_peek(&r->transaction, text, &f);
    watch_mark(&r->watch, 0, WATCH_QUEUED);
    if (!opened)
        api_postpone_call(L, r, f.text);
}

int api_raise_sql_error(lua_State *L, const statement_error *error, const char *text) {
    handle_push_error(L, error->code, text);
    if (*error->sqlstate)
        runtime_set_bytes(L, "sqlstate", bytes_of(error->sqlstate));
    return lua_error(L);
}

int api_raise_read_error(lua_State *L, runner *r, const statement_error *error) {
    r->call.outwaited = error->shortage && r->watch.stop;
    return error->shortage ? api_postpone_call(L, r, error->text)
                           : api_raise_sql_error(L, error, error->text);
}

static int trace_error(lua_State *L) {
    runner *r = instance_of(L)->runner;
    if (!r->call.ended && !r->call.instance->spoiled &&
        !handle_is_cached(L, r, CACHE_RETHROWN, 1)) {
        runner_trace(L, r, 1);
        handle_cache(L, r, CACHE_RETHROWN);
    }
    return 1;
}

int api_call_back(lua_State *L, int arguments) {
    int handler = lua_gettop(L) - arguments;
    handle_push_function(L, trace_error);
    lua_insert(L, handler);
    // Outside the host, the function can be abandoned as any of the listener's code can.
    fence_leave_host();
    int status = lua_pcall(L, arguments, LUA_MULTRET, handler);
    if (!fence_enter_host())
        luaL_error(L, "the call has been abandoned");
    lua_remove(L, handler);
    return status;
}

bytes api_check_string(lua_State *L, int index, const char *what) {
    if (lua_type(L, index) != LUA_TSTRING)
        luaL_error(L, "%s: expected a string, got %s", what, luaL_typename(L, index));
    return runtime_check_bytes(L, index);
}

bytes api_check_name(lua_State *L, int index, const char *what) {
    int64_to_text(L, index);
    bytes name = api_check_string(L, index, what);
    if (name.len == 0 || name.len > FLOW_NAME_BYTES)
        luaL_error(L, "%s: expected from 1 to %d bytes, got %d", what, FLOW_NAME_BYTES,
                   (int)name.len);
    return name;
}

static double parse_duration(lua_State *L, int index, const char *what) {
    if (lua_isnumber(L, index))
        luaL_error(L,
                   "%s: '%s' has no unit: write a number of milliseconds, or text such as \"5s\"",
                   what, lua_tostring(L, index));
    lua_pushvalue(L, index);
    marshal_push_function(L, "moonbean.common.units", "duration");
    lua_insert(L, -2);
    lua_call(L, 1, 2);
    if (!lua_isnumber(L, -2))
        luaL_error(L, "%s: %s", what, lua_tostring(L, -1));
    double duration_ms = lua_tonumber(L, -2);
    lua_pop(L, 2);
    return duration_ms;
}

int64_t api_check_duration(lua_State *L, int index, const char *what) {
    int64_t whole_ms;
    double duration_ms = 0;
    if (lua_type(L, index) == LUA_TNUMBER)
        duration_ms = lua_tonumber(L, index);
    else if (lua_type(L, index) == LUA_TSTRING)
        duration_ms = parse_duration(L, index, what);
    else if (int64_read(L, index, &whole_ms))
        duration_ms = (double)whole_ms;
    else
        luaL_error(L, "%s: expected milliseconds or text such as \"5s\", got %s", what,
                   luaL_typename(L, index));
    if (!(duration_ms >= 0))
        luaL_error(L, "%s: a duration cannot be negative or NaN", what);
    return (int64_t)ceil(fmin(duration_ms, LONGEST_MS));
}

bytes api_check_body(lua_State *L, runner *r, int index, const char *what) {
    if (lua_type(L, index) == LUA_TSTRING)
        return runtime_check_bytes(L, index);
    if (!lua_istable(L, index))
        luaL_error(L, "%s: expected a string or a table, got %s", what, luaL_typename(L, index));
    fault f;
    r->scratch.len = 0;
    if (!json_encode(L, index, &r->scratch, limits.body_bytes, &f))
        luaL_error(L, "%s: %s", what, f.text);
    return buffer_bytes(&r->scratch);
}
