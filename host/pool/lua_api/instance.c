#include "pool/lua_api/instance.h"

#include "base/log.h"
#include "modules/json.h"
#include "pool/lua_api/api.h"
#include "pool/lua_api/handle.h"
#include "pool/lua_api/wrapper.h"
#include "runtime/marshal.h"
#include "runtime/runtime.h"

#include <luajit.h>
#include <sys/random.h>

// For onStart and onStop, which may conflict with other transactions on PostgreSQL.
#define HOOK_TRIES 20

// What stays on the state's stack between calls.
enum {
    SLOT_CATCH = 1,
    SLOT_WRAPPER,
    SLOT_ON_MESSAGE,
    SLOT_ON_START,
    SLOT_ON_STOP,
    SLOT_LAST = SLOT_ON_STOP
};

static const handle_member *const members[HANDLE_KINDS] = {
    [HANDLE_MESSAGE] = api_message, [HANDLE_CTX] = api_ctx,   [HANDLE_DB] = api_db,
    [HANDLE_LOG] = api_log,         [HANDLE_HTTP] = api_http,
};

// Returns the source and the path of a module in the snapshot, or nothing.
static int find_lib(lua_State *L) {
    const char *module = luaL_checkstring(L, 1);
    const script *s = instance_of(L)->script;
    for (size_t i = 0; i < s->libs.count; i++) {
        if (strcmp(s->libs.items[i].module, module) == 0) {
            runtime_push_bytes(L, s->libs.items[i].text);
            lua_pushstring(L, s->libs.items[i].path);
            return 2;
        }
    }
    return 0;
}

// Its frame is large enough to use up the C stack before recursion has to allocate anything.
static int guarded_gsub(lua_State *L) {
    if (heap_stack_is_deep())
        return luaL_error(L, "C stack overflow");
    return lua_tocfunction(L, lua_upvalueindex(1))(L);
}

static void explain_error(lua_State *L, runner *r) {
    fault f;
    r->reason.len = 0;
    if (lua_isstring(L, 1))
        runner_set_reason(r, runtime_check_bytes(L, 1));
    else if (luaL_callmeta(L, 1, "__tostring") && lua_isstring(L, -1))
        runner_set_reason(r, runtime_check_bytes(L, -1));
    else if (!lua_istable(L, 1) || !json_encode(L, 1, &r->reason, REASON_BYTES, &f))
        buffer_printf(&r->reason, "an error of type %s was raised", luaL_typename(L, 1));
    if (r->reason.len == 0)
        buffer_printf(&r->reason, "an error with no text was raised");
}

// The message handler for lua_pcall: it records the reason and the trace.
static int catch_error(lua_State *L) {
    runner *r = instance_of(L)->runner;
    if (r->watch.stop && r->trace.len == 0)
        runner_trace(L, r, 1); // a pattern or a sort was stopped, with no hook
    if (!r->call.ended && !runner_is_stopped(r)) {
        if (!handle_is_cached(L, r, CACHE_RETHROWN, 1))
            runner_trace(L, r, 1);
        explain_error(L, r);
        r->call.verdict.outcome = handle_is_error(L, 1, JSON_ERROR_CODE) && r->transaction.delivery
                                      ? OUTCOME_REJECTED
                                      : OUTCOME_FAILED;
    }
    lua_settop(L, 1);
    return 1;
}

// Leaves the call that loads the script on the stack. No limit applies yet, so nothing raises.
static void prepare_state(instance *in, bool describe) {
    lua_State *L = in->L;
    runtime_open(L);
    luaJIT_setmode(L, 0, LUAJIT_MODE_ENGINE | LUAJIT_MODE_OFF);
    handle_install(L, members);
    handle_push_function(L, api_print);
    lua_setglobal(L, "print");
    lua_getglobal(L, "string");
    lua_getfield(L, -1, "gsub");
    lua_pushcclosure(L, guarded_gsub, 1);
    lua_setfield(L, -2, "gsub");
    lua_pop(L, 1);
    handle_push_function(L, catch_error);
    lua_pushcfunction(L, wrapper_call);
    marshal_push_function(L, "moonbean.host.instance", "load");
    runtime_push_bytes(L, in->script->main.text);
    lua_pushstring(L, in->script->main.path);
    handle_push_function(L, find_lib);
    uint64_t seed = 0;
    if (getrandom(&seed, sizeof seed, 0) != sizeof seed)
        abort(); // every instance would draw the same numbers
    lua_pushnumber(L, (double)seed);
    lua_pushboolean(L, describe);
}

// Lua's own errors name the file already.
static bool explain(const instance *in, const char *prefix, bytes reason, fault *f) {
    const char *path = in->script->main.path, *file = strrchr(path, '/');
    file = file ? file + 1 : path;
    bool named = memmem(reason.ptr, reason.len, file, strlen(file));
    return fault_set(f, FAULT_INVALID, "%s%s%s%.*s", named ? "" : path, named ? "" : ": ", prefix,
                     (int)reason.len, reason.ptr);
}

instance *instance_load(runner *r, const script *s, buffer *description, fault *f) {
    instance *in = NEW(instance);
    in->script = s;
    in->heap.limit_bytes = s->memory_limit_bytes;
    in->L = heap_open(&in->heap);
    if (!in->L) {
        free(in);
        fault_set(f, FAULT_SYSTEM, "%s: no memory for a Lua state", s->main.path);
        return NULL;
    }
    prepare_state(in, description);
    const verdict *v = runner_call(r, &(call_request){in, TASK_LOAD, .arguments = 5, .results = 4});
    if (v->outcome != OUTCOME_ACKNOWLEDGED) {
        explain(in, "", v->reason, f);
        instance_close(r, in);
        return NULL;
    }
    if (description)
        buffer_append(description, runtime_check_bytes(in->L, -1));
    lua_settop(in->L, SLOT_LAST);
    return in;
}

static const verdict *call(runner *r, instance *in, task t, int slot, delivery *d, bool on_trial) {
    lua_State *L = in->L;
    bool wrapped = d && wrapper_is_needed(in->script);
    if (wrapped)
        lua_pushvalue(L, SLOT_WRAPPER);
    lua_pushvalue(L, slot);
    if (d)
        handle_push(L, in, HANDLE_MESSAGE);
    handle_push(L, in, HANDLE_CTX);
    const verdict *v =
        runner_call(r, &(call_request){in, t, (d ? 2 : 1) + wrapped, 0, d, on_trial});
    if (in->abandoned)
        return v;
    in->call_number += in->batch.count;
    in->batch.count = 0;
    if (v->outcome != OUTCOME_ACKNOWLEDGED)
        lua_settop(L, SLOT_LAST);
    if (r->call.cached)
        handle_clear_cache(L, r);
    return v;
}

// Runs onStart or onStop as a transaction of its own.
static bool call_hook(runner *r, instance *in, task t, int slot, fault *f) {
    if (lua_isnil(in->L, slot))
        return true;
    const char *prefix = t == TASK_START ? "onStart failed: " : "onStop failed: ";
    const verdict *v;
    fault why;
    outcome result;
    int tries = 0;
    do {
        v = call(r, in, t, slot, NULL, false);
        result = transaction_settle(&r->transaction, v, &why);
    } while (transaction_take_conflict(&r->transaction) && result == OUTCOME_RETURNED &&
             ++tries < HOOK_TRIES);
    if (result == OUTCOME_ACKNOWLEDGED)
        return true;
    explain(in, prefix, v->reason.ptr ? v->reason : bytes_of(why.text), f);
    if (in->script->server && (result == OUTCOME_RETURNED || result == OUTCOME_SNOOZED))
        f->code = FAULT_UNAVAILABLE;
    return false;
}

bool instance_start(runner *r, instance *in, fault *f) {
    const script *s = in->script;
    in->heap.limit_bytes = s->memory_limit_bytes;
    size_t needed_bytes = (size_t)lua_gc(in->L, LUA_GCCOUNT, 0) * 1024;
    if (needed_bytes > s->memory_limit_bytes)
        return fault_set(f, FAULT_INVALID,
                         "%s: loading the script takes %zu bytes, more than its memoryLimit of %zu",
                         s->main.path, needed_bytes, s->memory_limit_bytes);
    if (s->jit)
        luaJIT_setmode(in->L, 0, LUAJIT_MODE_ENGINE | LUAJIT_MODE_ON);
    in->started = call_hook(r, in, TASK_START, SLOT_ON_START, f);
    if (in->started)
        heap_trim(&in->heap);
    return in->started;
}

const verdict *instance_handle(runner *r, instance *in, delivery *d, bool on_trial) {
    for (delivery *each = d; each && in->script->consumer.batch.size; each = each->companion)
        ARRAY_PUSH(in->batch, each);
    return call(r, in, TASK_MESSAGE, SLOT_ON_MESSAGE, d, on_trial);
}

void instance_close(runner *r, instance *in) {
    if (!in)
        return;
    fault f;
    free(in->batch.items);
    in->batch.count = 0;
    if (in->started && !in->spoiled && !call_hook(r, in, TASK_STOP, SLOT_ON_STOP, &f))
        log_error("%s", f.text);
    if (!in->abandoned) {
        // Finalizers are the script's code too.
        lua_sethook(in->L, NULL, 0, 0);
        runner_call(r, &(call_request){.instance = in, .task = TASK_CLOSE});
    }
    if (in->abandoned) {
        stray_release(in, r->stray_owner);
        return;
    }
    heap_close(&in->heap);
    free(in);
}
