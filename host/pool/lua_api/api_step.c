// `ctx:step`. A call reads all of its message's results at its first step, into a table by name. A
// step that has returned in this call has `true` there.
#include "base/clock.h"
#include "base/limit.h"
#include "modules/stored_value.h"
#include "pool/lua_api/api.h"
#include "runtime/runtime.h"
#include "transaction/flow.h"

// Giving up means running the step again, so a result outwaits a short outage of its database.
#define STORE_TRIES 20
#define STORE_PAUSE_NS (250 * NS_PER_MS)

enum { NAME = 2, FUNCTION, RESULTS };

static void append_counted(buffer *out, bytes text) {
    buffer_append(out, (bytes){(const char *)&text.len, sizeof text.len});
    buffer_append(out, text);
}

static void gather(bytes name, bytes result, void *out) {
    append_counted(out, name);
    append_counted(out, result);
}

static void push_counted(lua_State *L, bytes *rest) {
    size_t length;
    memcpy(&length, rest->ptr, sizeof length);
    lua_pushlstring(L, rest->ptr + sizeof length, length);
    *rest = bytes_after(*rest, sizeof length + length);
}

static void push_results(lua_State *L, runner *r) {
    if (handle_push_cached(L, r, CACHE_STEPS))
        return;
    lua_newtable(L);
    fault f;
    r->scratch.len = 0;
    watch_mark(&r->watch, WATCH_QUEUED, 0);
    bool read = flow_read_steps(&r->transaction, gather, &r->scratch, &f);
    watch_mark(&r->watch, 0, WATCH_QUEUED);
    if (!read)
        api_postpone_call(L, r, f.text);
    for (bytes rest = buffer_bytes(&r->scratch); rest.len; lua_rawset(L, -3)) {
        push_counted(L, &rest);
        push_counted(L, &rest);
    }
    handle_cache(L, r, CACHE_STEPS);
}

static void store_result(lua_State *L, runner *r, bytes name, bytes result) {
    fault f;
    bool stored = false;
    watch_mark(&r->watch, WATCH_QUEUED, 0);
    for (int tries = 0; !stored && tries < STORE_TRIES; tries++) {
        if (tries)
            clock_sleep_ns(STORE_PAUSE_NS);
        stored = flow_store_step(&r->transaction, name, result, &f);
    }
    watch_mark(&r->watch, 0, WATCH_QUEUED);
    if (!stored)
        api_postpone_call(L, r, f.text);
}

// No attempt would do better, and each would repeat what the step has done.
static int reject(lua_State *L, runner *r, const char *problem, const char *cause) {
    lua_pushfstring(L, "ctx:step: the result of '%s' %s: %s", lua_tostring(L, NAME), problem,
                    cause);
    return api_end_call(L, r, (verdict){OUTCOME_REJECTED, .reason = runtime_check_bytes(L, -1)});
}

// Leaves the encoding of what the function returned on top of the stack, once that is durable.
static void run_step(lua_State *L, runner *r, bytes name) {
    lua_settop(L, RESULTS);
    lua_pushvalue(L, FUNCTION);
    r->call.in_step = true;
    int status = api_call_back(L, 0);
    r->call.in_step = false;
    if (status != 0)
        lua_error(L);
    // The function has caught the error that ended its call, so it may not have done its work.
    if (r->call.ended || runner_is_stopped(r))
        api_enter(L, HANDLE_CTX);
    fault f;
    r->scratch.len = 0;
    if (!stored_value_encode(L, RESULTS + 1, &r->scratch, limits.body_bytes, &f))
        reject(L, r, "cannot be stored", f.text);
    api_free_readers(r);
    store_result(L, r, name, buffer_bytes(&r->scratch));
    lua_settop(L, RESULTS);
    runtime_push_bytes(L, buffer_bytes(&r->scratch));
}

int api_step(lua_State *L) {
    runner *r = api_enter(L, HANDLE_CTX);
    api_need_message(L, r, "ctx:step");
    if (r->call.instance->batch.count)
        return luaL_error(
            L, "ctx:step works only in onMessage: a message may come again in another batch");
    bytes name = api_check_name(L, NAME, "ctx:step's name");
    if (!lua_isfunction(L, FUNCTION))
        return luaL_error(L, "ctx:step: expected a function after the name, got %s",
                          luaL_typename(L, FUNCTION));
    if (lua_gettop(L) > FUNCTION)
        return luaL_error(L, "ctx:step passes no arguments to its function: use a closure");
    if (r->call.in_step)
        return luaL_error(L, "ctx:step cannot be nested");
    bool acted_outside = r->transaction.acted_outside;
    api_block(L, r, "ctx:step");
    push_results(L, r);
    lua_pushvalue(L, NAME);
    lua_rawget(L, RESULTS);
    if (lua_isboolean(L, -1))
        return luaL_error(L,
                          "ctx:step: '%s' has run already in this call. Give each step its own "
                          "name, as in \"%s-\" .. index",
                          name.ptr, name.ptr);
    if (lua_isnil(L, -1))
        run_step(L, r, name);
    r->transaction.acted_outside = acted_outside; // a step that is stored is not repeated
    lua_pushvalue(L, NAME);
    lua_pushboolean(L, true);
    lua_rawset(L, RESULTS);
    // The first run gets a copy too, so that it sees just what a later one would.
    int count = stored_value_decode(L, runtime_check_bytes(L, -1));
    return count >= 0 ? count : reject(L, r, "cannot be read", "it is damaged on disk");
}
