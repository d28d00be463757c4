#include "pool/call/runner.h"

#include "base/utf8.h"
#include "runtime/runtime.h"

#include <inttypes.h>
#include <stdio.h>

#define TRACE_BYTES 8192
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

// It runs at every instruction once it is armed, so that no pcall or coroutine outlasts it.
static void on_hook(lua_State *L, lua_Debug *where) {
    (void)where;
    runner *r = instance_of(L)->runner;
    if (!runner_is_stopped(r)) {
        lua_sethook(L, NULL, 0, 0);
        lua_gc(L, LUA_GCCOLLECT, 0);
        heap_collected(&instance_of(L)->heap);
        return;
    }
    if (!r->call.instance->spoiled) {
        r->call.instance->spoiled = true;
        runner_trace(L, r, 0);
    }
    lua_pushliteral(L, "the call has been stopped");
    lua_error(L);
}

static void arm_hook(instance *in) {
    lua_sethook(in->L, on_hook, LUA_MASKCOUNT, 1);
}

static void on_alarm(heap *h, heap_event event) {
    instance *in = CONTAINER_OF(h, instance, heap);
    in->runner->call.exhausted |= event == HEAP_EXHAUSTED;
    in->runner->call.too_deep |= event == HEAP_TOO_DEEP;
    if (in->runner->call.task != TASK_CLOSE)
        arm_hook(in);
}

static void on_interrupt(watch *w) {
    const call_state *call = &CONTAINER_OF(w, runner, watch)->call;
    if (call->task != TASK_CLOSE)
        arm_hook(call->instance);
}

static void on_stuck(watch *w, overrun cause) {
    runner *r = CONTAINER_OF(w, runner, watch);
    buffer reason = {0};
    describe_overrun(&r->call, cause, &reason);
    buffer_printf(&reason, " and could not be stopped");
    buffer_put(&reason, '\0');
    crash_file_give_up(&r->crash_thread, reason.ptr);
}

void runner_open(runner *r, services *s) {
    r->services = s;
    r->transaction.broker = s ? s->broker : NULL;
    r->watch.interrupt = on_interrupt;
    r->watch.stuck = on_stuck;
    heap_note_stack();
    crash_file_add_thread(&r->crash_thread);
    watchdog_add(&r->watch);
}

void runner_close(runner *r) {
    watchdog_remove(&r->watch);
    crash_file_remove_thread(&r->crash_thread);
    transaction_free(&r->transaction);
    draft_free(&r->draft);
    buffer_free(&r->reason);
    buffer_free(&r->trace);
    buffer_free(&r->correlation_id);
    buffer_free(&r->scratch);
    http_client_close(r->http);
    sql_detach(r->reader_sql);
    sqlite3_close(r->reader);
}

void runner_begin(runner *r, instance *in, task t, delivery *d, bool on_trial) {
    const script *s = in->script;
    r->call = (call_state){
        .instance = in, .task = t, .in_transaction = s->transaction == TRANSACTION_REQUIRED};
    r->reason.len = r->trace.len = 0;
    r->transaction.delivery = d;
    in->runner = r;
    in->heap.alarm = on_alarm;
    r->crash_thread.listener = s->consumer.name;
    r->crash_thread.activity = activities[t];
    // What goes wrong in stopping a version that has served would not recur in starting it.
    if (d)
        crash_file_enter_delivery(&r->crash_thread, d, on_trial);
    else
        crash_file_enter_script(&r->crash_thread, t >= TASK_STOP && in->deployed ? 0 : s->digest);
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
    call->verdict = (verdict){.outcome = OUTCOME_FAILED};
    r->reason.len = 0;
    if (call->too_deep)
        buffer_printf(&r->reason, "C stack overflow in %s", activities[call->task]);
    else if (call->exhausted)
        buffer_printf(&r->reason, "%s went past its memoryLimit of %zu bytes",
                      activities[call->task], call->instance->heap.limit_bytes);
    else
        describe_overrun(call, cause, &r->reason);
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
    } else if (call->statement) {
        runner_set_reason(r, BYTES("an error in a finalizer cut a statement short"));
    } else if (call->rollback_only) {
        runner_set_reason(r, BYTES(ROLLBACK_ONLY_REASON));
    } else {
        call->verdict.outcome = OUTCOME_ACKNOWLEDGED;
    }
}

const verdict *runner_end(runner *r, int status) {
    call_state *call = &r->call;
    overrun cause = watch_end(&r->watch);
    crash_file_enter_nothing(&r->crash_thread);
    call->instance->heap.alarm = NULL;
    call->instance->call_number++;
    if (call->statement)
        sql_finish(call->statement);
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
