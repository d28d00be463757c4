#include "broker/commit.h"

#include "base/clock.h"
#include "base/log.h"
#include "broker/flight.h"
#include "broker/pending.h"
#include "broker/plan.h"
#include "broker/queue.h"
#include "broker/quota.h"
#include "broker/route.h"
#include "broker/run.h"
#include "broker/view.h"

#define TURN_PER_COMMIT 3
#define LONGEST_TURN_NS (25 * NS_PER_MS)

void commit_confirm(confirm *c) {
    static const commit_proof proof;
    c->committed(c, &proof);
}

// Leaves the batch empty, and returns those who waited for it.
static confirm *close_batch(broker *b, batch *done) {
    for (size_t i = 0; i < done->runs.count; i++)
        run_unpin(done->runs.items[i]);
    for (size_t i = 0; i < done->segments.count; i++) {
        b->fresh_bytes -= done->segments.items[i]->size;
        quota_leave(b, done->segments.items[i]);
        segment_release(done->segments.items[i]);
    }
    b->congested = b->fresh_bytes > CONGESTED_BYTES;
    confirm *waiting = done->confirms;
    done->settled = NULL;
    done->confirms = NULL;
    done->runs.count = done->segments.count = 0;
    return waiting;
}

static void apply_timers(broker *b) {
    const plan *p = &b->plan;
    fault f;
    if (p->promoting && !ledger_next_due(b->ledger, TIMER_DELAY, 0, &b->due_ms[TIMER_DELAY], &f)) {
        b->due_ms[TIMER_DELAY] = 0;
        pending_stall(b, &f);
    }
    for (size_t i = 0; i < p->runs.count; i++) {
        const ledger_run *row = &p->runs.items[i];
        if (row->present && row->due_ms)
            pending_deadline(b, TIMER_DELAY, row->due_ms);
        else
            pending_deadline(b, TIMER_EXPIRY, row->expires_ms);
    }
    for (size_t i = 0; i < p->promotions.count; i++) {
        pending_deadline(b, TIMER_EXPIRY, p->promotions.items[i].expires_ms);
        view_offer(p->promotions.items[i].queue, p->promotions.items[i].new_key, ALL_SLOTS);
    }
    // A keeper that is not ticking has to work out its sleep again.
    if (!b->keeper_ticking)
        pthread_cond_signal(&b->keeper_wake);
}

static void apply(broker *b) {
    batch *done = &b->writing;
    plan *p = &b->plan;
    if (b->failing && (p->runs.count || done->settled)) {
        log_info("the database works again");
        b->failing = false;
    }
    dedup_committed(b->dedup);
    quota_committed(b);
    for (size_t i = 0; i < p->queues.count; i++) {
        queue *q = p->queues.items[i];
        q->saved = q->saving;
        q->has_row |= q->writing_row;
        q->in_commit = q->writing_row = false;
    }
    for (size_t i = 0; i < done->runs.count; i++) {
        run *r = done->runs.items[i];
        r->state = RUN_STORED;
        r->queue->fresh -= __builtin_popcountll(r->present);
        if (r->present & ~r->taken)
            view_wake(r->queue);
    }
    for (flight *fl = done->settled, *next; fl; fl = next) {
        next = fl->next;
        flight_committed(fl);
    }
    apply_timers(b);
    for (confirm *c = close_batch(b, done), *next; c; c = next) {
        next = c->next;
        commit_confirm(c);
    }
    if (p->erased)
        queue_free(p->erasing);
}

static void void_run(run *r) {
    queue *q = r->queue;
    for (uint64_t slots = r->present; slots; slots &= slots - 1) {
        const message *m = r->segment->messages[FIRST_SLOT(slots)];
        int64_t group = group_hash(m);
        feed_source source;
        if (flight_lent(q, m, &source))
            q->feed->done(q->feed->user, source.token, FEED_REFUSED);
        if (group) {
            view_unpark(q, group, PLACE(r->key, FIRST_SLOT(slots)));
            view_advance_group(q, group);
        }
        q->fresh--;
        q->enqueued--;
    }
    memset(q->tails, 0, sizeof q->tails);
    r->state = RUN_VOID;
    r->present = 0;
}

static void abandon_batch(broker *b, batch *failed, const fault *f) {
    for (size_t i = 0; i < failed->outputs.count; i++)
        free(failed->outputs.items[i].message);
    failed->outputs.count = 0;
    for (size_t i = 0; i < failed->runs.count; i++)
        void_run(failed->runs.items[i]);
    for (flight *fl = failed->settled, *next; fl; fl = next) {
        next = fl->next;
        flight_undo(fl);
    }
    for (confirm *c = close_batch(b, failed), *next; c; c = next) {
        next = c->next;
        c->refused(c, f);
    }
}

// What came in during the failed commit may rest on it, so that goes too.
static void abandon(broker *b, const fault *f) {
    pending_stall(b, f);
    dedup_abandon(b->dedup);
    ledger_end_charges(b->ledger, NULL, NULL);
    b->undo_count++;
    route_close_segments(b);
    abandon_batch(b, &b->writing, f);
    abandon_batch(b, &b->open, f);
    for (size_t i = 0; i < b->plan.queues.count; i++) {
        queue *q = b->plan.queues.items[i];
        q->row_changed |= q->writing_row;
        q->in_commit = q->writing_row = false;
        pending_queue(q);
    }
    for (size_t i = 0; i < b->dirty.count; i++)
        b->dirty.items[i]->unwanted = b->dirty.items[i]->reserved = 0;
    b->awaited = false;
}

// Storing a message can cost more than handling it. If such commits followed one another, handlers
// would fall ever further behind, so after a long one they get a longer turn.
static void give_handlers_a_turn(broker *b, int64_t began_ns) {
    int64_t now_ns = clock_monotonic_ns(), turn_ns = TURN_PER_COMMIT * (now_ns - began_ns);
    b->handlers_turn_ns = now_ns + (turn_ns < LONGEST_TURN_NS ? turn_ns : LONGEST_TURN_NS);
}

bool commit_now(broker *b, fault *f) {
    bool committed = store_begin(b->store, f);
    int64_t began_ns = clock_monotonic_ns();
    if (committed) {
        int64_t now_ms = clock_steady_ms();
        broker_lock(b);
        plan_make(b, now_ms);
        committed = !dedup_dirty(b->dedup, now_ms) || dedup_write(b->dedup, now_ms, f);
        broker_unlock(b);
    }
    committed = committed && plan_write(b, f) && store_commit(b->store, f);
    if (!committed)
        store_rollback(b->store);
    broker_lock(b);
    if (committed)
        apply(b);
    else
        abandon(b, f);
    broker_unlock(b);
    plan_clear(&b->plan);
    give_handlers_a_turn(b, began_ns);
    return committed;
}

void commit_upkeep(broker *b) {
    fault f;
    store_acquire(b->store);
    commit_now(b, &f);
    store_release(b->store);
}

void broker_write_alone(broker *b) {
    fault f;
    store_acquire(b->store);
    if (b->pending_since_ns || store_in_transaction(b->store))
        commit_now(b, &f);
}

void broker_commit(broker *b) {
    if (!b->pending_since_ns)
        return;
    broker_write_alone(b);
    store_release(b->store);
}
