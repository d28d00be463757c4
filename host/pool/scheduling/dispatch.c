#include "pool/scheduling/dispatch.h"

#include "base/clock.h"
#include "pool/lua_api/api.h"
#include "transaction/postgres/bundle.h"

#include <stdio.h>

#define AWAIT_TRIAL_MS 100

static void note_error(listener *l, bytes text) {
    lock_take(&l->pool->lock);
    l->last_error.len = 0;
    buffer_append(&l->last_error, text);
    l->last_error_ms = clock_wall_ms();
    lock_drop(&l->pool->lock);
}

static void count_instances(listener *l, int change) {
    lock_take(&l->pool->lock);
    l->instances += (unsigned)change;
    lock_drop(&l->pool->lock);
}

static void report_failure(time_slice *s, const message *m, unsigned attempt, outcome result,
                           bytes reason) {
    char digits[16];
    snprintf(digits, sizeof digits, "%u", attempt);
    const buffer *correlation = &s->runner->correlation_id;
    log_field fields[] = {
        {BYTES("correlationId"), correlation->len ? buffer_bytes(correlation) : NO_BYTES, false},
        {BYTES("attempt"), bytes_of(digits), true},
        {BYTES("reason"), reason, false}};
    bool final = result == OUTCOME_REJECTED;
    api_write_log(final ? LOG_LEVEL_ERROR : LOG_LEVEL_WARN,
                  bytes_of(final ? "message dead-lettered" : "message failed and will be retried"),
                  s->listener->name, m, fields, COUNT_OF(fields));
    note_error(s->listener, reason);
}

static void note_correlation(time_slice *s, const message *m) {
    s->runner->correlation_id.len = 0;
    buffer_append(&s->runner->correlation_id, message_field(m, FIELD_CORRELATION_ID));
}

// Those of a batch that its handler has set aside.
static void report_rejections(time_slice *s, const delivery *d) {
    for (; d; d = d->companion) {
        if (d->rejection) {
            note_correlation(s, d->message);
            report_failure(s, d->message, d->count, OUTCOME_REJECTED, bytes_of(d->rejection));
            s->tally.dead_lettered++;
        }
    }
}

static void settle_now(time_slice *s, delivery *d, const verdict *v) {
    // Settling may free the message, so the log gets copies of its ids.
    message heading = {.id = d->message->id};
    note_correlation(s, d->message);
    unsigned attempt = d->count;
    size_t count = delivery_count_kept(d);
    fault f;
    s->runner->transaction.delivery = d;
    outcome result = transaction_settle(&s->runner->transaction, v, &f);
    s->tally.acknowledged += result == OUTCOME_ACKNOWLEDGED ? count : 0;
    s->tally.snoozed += result == OUTCOME_SNOOZED ? count : 0;
    s->tally.failed += result == OUTCOME_FAILED ? count : 0;
    s->tally.dead_lettered += result == OUTCOME_REJECTED ? count : 0;
    if (count && (result == OUTCOME_FAILED || result == OUTCOME_REJECTED))
        report_failure(s, &heading, attempt, result, v->reason.ptr ? v->reason : bytes_of(f.text));
}

static void settle(time_slice *s, delivery *d, const verdict *v) {
    if (s->runner->transaction.source)
        bundle_settle(&s->runner->transaction, v);
    else
        settle_now(s, d, v);
}

// A message that is blamed for a restart is not run: it only pays for the last time.
static void punish(time_slice *s, delivery *d, outcome penalty, const char *reason) {
    message heading = {.id = d->message->id};
    delivery copy = {&heading, .queue = d->queue};
    settle(s, d, &(verdict){penalty, .reason = bytes_of(reason)});
    broker_commit(s->runner->services->broker);
    crash_file_pardon(&copy);
}

static bool start_instance(time_slice *s) {
    fault f;
    instance *in = instance_load(s->runner, s->listener->script, NULL, &f);
    if (in && instance_start(s->runner, in, &f)) {
        in->deployed = true;
        s->instance = in;
        count_instances(s->listener, 1);
        s->now_ns = clock_monotonic_ns();
        return true;
    }
    instance_close(s->runner, in);
    log_error("listener %s cannot start another instance: %s", s->listener->name, f.text);
    note_error(s->listener, bytes_of(f.text));
    s->start_failed = true;
    return false;
}

static void drop_instance(time_slice *s) {
    instance_close(s->runner, s->instance);
    s->instance = NULL;
    count_instances(s->listener, -1);
}

static int64_t run(time_slice *s, delivery *d) {
    runner *r = s->runner;
    if (!s->instance && !start_instance(s)) {
        settle(s, d, &(verdict){.outcome = OUTCOME_RETURNED});
        return 0;
    }
    if ((d->alone && !r->transaction.source) || s->on_trial)
        broker_commit(r->services->broker);
    // Workers that share a listener wait for each other in the broker. If that counted as the
    // handler's time, a listener that had once been taken for slow would stay so.
    int64_t start_ns = s->shared ? clock_monotonic_ns() : s->now_ns;
    const verdict *v = instance_handle(r, s->instance, d, s->on_trial);
    s->now_ns = clock_monotonic_ns();
    if (v->outcome != OUTCOME_RETURNED)
        report_rejections(s, d);
    settle(s, d, v);
    histogram_add(&s->tally.handler_time, s->now_ns - start_ns);
    int64_t apart_ns = (r->call.first_write_ns ? r->call.first_write_ns : s->now_ns) - start_ns;
    if (r->call.blocked)
        apart_ns = INT64_MAX;
    if (s->instance->spoiled)
        drop_instance(s);
    return apart_ns;
}

int64_t dispatch(time_slice *s, delivery *d) {
    if (crash_file_doubts_batch(d)) {
        settle(s, d, &(verdict){OUTCOME_FAILED, .split = true});
        return 0;
    }
    char reason[CRASH_REASON_SIZE];
    crash_history found = crash_file_history(d, reason);
    int64_t apart_ns = 0;
    s->on_trial = found == HISTORY_ON_TRIAL;
    s->runner->stray_owner = &s->listener->stray_owner;
    if (found == HISTORY_CLEAN || found == HISTORY_ON_TRIAL)
        apart_ns = run(s, d);
    else if (found == HISTORY_AWAIT_TRIAL)
        settle(s, d, &(verdict){OUTCOME_SNOOZED, .delay_ms = AWAIT_TRIAL_MS});
    else
        punish(s, d, found == HISTORY_KILLER ? OUTCOME_FAILED : OUTCOME_REJECTED, reason);
    if (s->on_trial)
        crash_file_end_trial();
    return apart_ns;
}

static void finish_bundle(time_slice *s) {
    transaction *t = &s->runner->transaction;
    const verdict *v;
    delivery *d;
    while ((d = bundle_next(t)))
        dispatch(s, d);
    if ((d = bundle_failure(t, &v)))
        settle_now(s, d, v);
    bundle_report report = bundle_end(t);
    s->tally.acknowledged += report.acknowledged;
    s->tally.repeats += report.repeats;
    s->tally.commits += report.commits;
    s->tally.conflicts += report.conflicts;
    s->trouble = report.trouble;
}

bool dispatch_bundle(time_slice *s, void (*wants_help)(void *listener)) {
    bool filled;
    if (!bundle_take(&s->runner->transaction, s->listener->consumer, &filled))
        return false;
    if (filled)
        wants_help(s->listener);
    finish_bundle(s);
    return true;
}

void dispatch_take_over(time_slice *s) {
    const verdict *v = runner_take_over(s->runner);
    settle(s, s->runner->transaction.delivery, v);
    histogram_add(&s->tally.handler_time, clock_monotonic_ns() - s->now_ns);
    drop_instance(s);
    if (s->on_trial)
        crash_file_end_trial();
    if (s->runner->transaction.source)
        finish_bundle(s);
}

void dispatch_report(const time_slice *s) {
    tally *total = &s->listener->tally;
    total->acknowledged += s->tally.acknowledged;
    total->failed += s->tally.failed;
    total->dead_lettered += s->tally.dead_lettered;
    total->snoozed += s->tally.snoozed;
    total->repeats += s->tally.repeats;
    total->commits += s->tally.commits;
    total->conflicts += s->tally.conflicts;
    total->handler_time.sum_ns += s->tally.handler_time.sum_ns;
    for (int bucket = 0; bucket < HISTOGRAM_BUCKETS; bucket++)
        total->handler_time.counts[bucket] += s->tally.handler_time.counts[bucket];
}
