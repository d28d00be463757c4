#include "pool/call/runner.h"

#include "base/clock.h"
#include "base/thread.h"
#include "base/utf8.h"
#include "pool/call/row_loop.h"
#include "runtime/luajit_check.h"
#include "runtime/runtime.h"

#include <inttypes.h>
#include <stdio.h>

#define TRACE_BYTES 8192
// How long a stopped call may go on before it is signalled, and before it is abandoned.
#define SIGNAL_AFTER_NS (20 * NS_PER_MS)
#define ABANDON_AFTER_NS (250 * NS_PER_MS)
// One that is stuck inside the host, as in SQLite, holds what others need and cannot be abandoned.
#define RESTART_AFTER_NS (10000 * NS_PER_MS)
#define CLOSE_TIMEOUT_MS 5000
// A buffer that one large message has grown is not kept for ever.
#define SCRATCH_KEPT_BYTES (64 << 10)

static const char *const activities[] = {
    [TASK_LOAD] = "loading the script", [TASK_START] = "onStart",
    [TASK_MESSAGE] = "onMessage",       [TASK_STOP] = "onStop",
    [TASK_CLOSE] = "a finalizer",
};

static int64_t timeout_ms_of(const call_state *call) {
    const script *s = call->instance->script;
    if (call->task == TASK_CLOSE)
        return CLOSE_TIMEOUT_MS;
    return call->task == TASK_LOAD ? s->load_timeout_ms : s->timeout_ms;
}

static void describe_overrun(const call_state *call, overrun cause, buffer *text) {
    if (cause == OVERRUN_WRITER_TIMEOUT)
        buffer_printf(text,
                      "%s held the database's writer past its writerTimeout of %" PRId64 " ms",
                      activities[call->task], call->instance->script->writer_timeout_ms);
    else
        buffer_printf(text, "%s ran past its timeout of %" PRId64 " ms", activities[call->task],
                      timeout_ms_of(call));
}

bool runner_is_stopped(const runner *r) {
    return r->call.exhausted || r->call.too_deep || r->watch.stop;
}

static void on_stop_hook(lua_State *L, lua_Debug *where);

static void arm_stop(const instance *in) {
    lua_sethook(in->L, on_stop_hook, LUA_MASKCOUNT, HOOK_STOP);
}

static int raise_stopped(lua_State *L) {
    instance *in = instance_of(L);
    if (!in->spoiled) {
        in->spoiled = true;
        runner_trace(L, in->runner, 0);
    }
    lua_pushliteral(L, "the call has been stopped");
    return lua_error(L);
}

// It runs at every instruction once it is armed, so that no pcall or coroutine outlasts it.
static void on_stop_hook(lua_State *L, lua_Debug *where) {
    (void)where;
    arm_stop(instance_of(L));
    fence_call_host(L, raise_stopped);
}

// If this undoes the watchdog's hook, that is set again within a tick.
static void on_collect_hook(lua_State *L, lua_Debug *where) {
    (void)where;
    lua_sethook(L, NULL, 0, 0);
    lua_gc(L, LUA_GCCOLLECT, 0);
    heap_collected(&instance_of(L)->heap);
}

static void on_alarm(heap *h, heap_event event) {
    instance *in = CONTAINER_OF(h, instance, heap);
    if (!fence_enter_host())
        return;
    in->runner->call.exhausted |= event == HEAP_EXHAUSTED;
    in->runner->call.too_deep |= event == HEAP_TOO_DEEP;
    if (runner_is_stopped(in->runner))
        arm_stop(in);
    else if (!in->closing)
        lua_sethook(in->L, on_collect_hook, LUA_MASKCOUNT, 1);
    fence_leave_host();
}

static void on_cut_off(fence *f) {
    CONTAINER_OF(f, call_state, fence)->instance->abandoned = true;
    crash_file_enter_abandoned();
}

static _Noreturn void give_up(runner *r, overrun cause) {
    buffer reason = {0};
    describe_overrun(&r->call, cause, &reason);
    buffer_printf(&reason, " and could not be stopped");
    buffer_put(&reason, '\0');
    crash_file_give_up(r->crash_thread, reason.ptr);
}

static void on_interrupt(watch *w, overrun cause, int64_t ignored_ns) {
    runner *r = CONTAINER_OF(w, runner, watch);
    call_state *call = &r->call;
    bool own_thread = r->calls_apart;
    if (call->fence.closed) {
        if (!call->handed_over)
            call->handed_over = own_thread ? sem_post(&r->call_over) == 0 : r->replace_thread(r);
        return;
    }
    arm_stop(call->instance);
    if (ignored_ns > RESTART_AFTER_NS)
        give_up(r, cause);
    call->fence.wanted =
        ignored_ns > ABANDON_AFTER_NS && (own_thread || call->task == TASK_MESSAGE);
    if (ignored_ns > SIGNAL_AFTER_NS)
        fence_signal(&call->fence);
}

static void adopt_thread(void) {
    heap_note_stack();
    fence_begin_thread();
    crash_file_add_thread();
}

void runner_open(runner *r, services *s) {
    r->services = s;
    r->transaction.broker = s ? s->broker : NULL;
    r->watch.interrupt = on_interrupt;
    sem_init(&r->call_over, 0, 0);
    adopt_thread();
    watchdog_add(&r->watch);
}

void runner_close(runner *r) {
    watchdog_remove(&r->watch);
    crash_file_remove_thread();
    sem_destroy(&r->call_over);
    transaction_free(&r->transaction);
    draft_free(&r->draft);
    buffer_free(&r->reason);
    buffer_free(&r->trace);
    buffer_free(&r->correlation_id);
    buffer_free(&r->scratch);
    http_client_close(r->http);
}

static void begin_call(runner *r, const call_request *request) {
    instance *in = request->instance;
    const script *s = in->script;
    task t = request->task;
    r->call = (call_state){.instance = in,
                           .task = t,
                           .in_transaction = s->transaction == TRANSACTION_REQUIRED,
                           .fence = {.cut_off = on_cut_off, .thread = pthread_self()}};
    r->reason.len = r->trace.len = 0;
    r->transaction.delivery = request->delivery;
    r->transaction.acted_outside = false;
    transaction_bind(&r->transaction, s->data_source);
    in->runner = r;
    in->closing = t == TASK_CLOSE;
    in->heap.alarm = on_alarm;
    r->crash_thread = crash_file_describe(s->consumer.name, activities[t]);
    // What goes wrong in stopping a version that has served would not recur in starting it.
    if (request->delivery)
        crash_file_enter_delivery(request->delivery, request->on_trial);
    else
        crash_file_enter_script(t >= TASK_STOP && in->deployed ? 0 : s->digest);
    watch_begin(&r->watch, timeout_ms_of(&r->call), s->writer_timeout_ms);
}

void runner_set_reason(runner *r, bytes reason) {
    r->reason.len = 0;
    buffer_append(&r->reason, utf8_cut(reason, REASON_BYTES));
}

void runner_trace(lua_State *L, runner *r, int level) {
    luaL_traceback(L, L, NULL, level);
    r->trace.len = 0;
    buffer_append(&r->trace, utf8_cut(runtime_check_bytes(L, -1), TRACE_BYTES));
    lua_pop(L, 1);
}

// Being stopped overrides whatever the code made of it, and nothing more runs in that state.
static void judge_stopped(runner *r, overrun cause) {
    call_state *call = &r->call;
    call->instance->spoiled = true;
    if (call->outwaited)
        return;
    call->verdict = (verdict){.outcome = OUTCOME_FAILED};
    r->reason.len = 0;
    if (call->too_deep)
        buffer_printf(&r->reason, "C stack overflow in %s", activities[call->task]);
    else if (call->exhausted)
        buffer_printf(&r->reason, "%s went past its memoryLimit of %zu bytes",
                      activities[call->task], call->instance->heap.limit_bytes);
    else
        describe_overrun(call, cause, &r->reason);
    if (call->instance->abandoned)
        buffer_printf(&r->reason, " and could not be stopped, so its thread was left behind");
}

static void judge_unended(runner *r, int status) {
    call_state *call = &r->call;
    if (status == LUA_ERRRUN && r->reason.len)
        return; // the message handler has judged it
    call->verdict.outcome = OUTCOME_FAILED;
    if (status != 0) {
        // There was no stack or no memory left to run the message handler in.
        bool explained = lua_type(call->instance->L, -1) == LUA_TSTRING;
        runner_set_reason(r, bytes_of(explained ? lua_tostring(call->instance->L, -1) : "failed"));
    } else if (call->rollback_only) {
        runner_set_reason(r, BYTES(ROLLBACK_ONLY_REASON));
    } else {
        call->verdict.outcome = OUTCOME_ACKNOWLEDGED;
    }
}

static const verdict *end_call(runner *r, int status) {
    call_state *call = &r->call;
    overrun cause = watch_end(&r->watch);
    crash_file_enter_nothing();
    while (call->loops)
        row_loop_close(&call->loops);
    if (!call->instance->abandoned) {
        call->instance->heap.alarm = NULL;
        call->instance->call_number++;
    }
    if (cause != OVERRUN_NONE || call->exhausted || call->too_deep)
        judge_stopped(r, cause);
    else if (!call->ended)
        judge_unended(r, status);
    if (call->verdict.outcome != OUTCOME_ACKNOWLEDGED) {
        call->verdict.reason = buffer_bytes(&r->reason);
        call->verdict.trace = buffer_bytes(&r->trace);
    }
    if (r->scratch.capacity > SCRATCH_KEPT_BYTES)
        buffer_free(&r->scratch);
    return &call->verdict;
}

const verdict *runner_take_over(runner *r) {
    adopt_thread();
    return end_call(r, LUA_ERRRUN);
}

// Once the listener's code has returned, the runner may be another thread's.
static const verdict *call_here(runner *r, const call_request *request) {
    instance *in = request->instance;
    int status = 0;
    begin_call(r, request);
    fence_enter(&r->call.fence);
    if (request->task == TASK_CLOSE)
        lua_close(in->L);
    else
        status = lua_pcall(in->L, request->arguments, request->results, 1);
    if (fence_leave())
        stray_end(in);
    return end_call(r, status);
}

typedef struct {
    runner *runner;
    const call_request *request;
} errand;

static void *run_errand(void *user) {
    errand e = *(errand *)user;
    adopt_thread();
    call_here(e.runner, e.request);
    crash_file_remove_thread();
    sem_post(&e.runner->call_over);
    return NULL;
}

const verdict *runner_call(runner *r, const call_request *request) {
    errand e = {r, request};
    pthread_t thread;
    r->calls_apart = request->task != TASK_MESSAGE;
    if (r->calls_apart && !thread_start(THREAD_WORKER, run_errand, &e, &thread, &(fault){0}))
        r->calls_apart = false;
    if (!r->calls_apart)
        return call_here(r, request);
    while (sem_wait(&r->call_over) != 0)
        continue;
    if (!request->instance->abandoned) {
        pthread_join(thread, NULL);
        return &r->call.verdict;
    }
    pthread_detach(thread);
    return end_call(r, LUA_ERRRUN);
}
