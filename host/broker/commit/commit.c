#include "broker/commit/commit.h"

#include "broker/commit/write_set.h"
#include "broker/delivery/cursor.h"
#include "broker/delivery/gates.h"
#include "broker/delivery/hold_log.h"
#include "broker/delivery/route.h"
#include "broker/health.h"
#include "broker/queues/catalog.h"
#include "broker/queues/quota.h"

struct commit_proof {
    char unused;
};

void commit_confirm(confirm *c) {
    static const commit_proof proof;
    c->committed(c, &proof);
}

bool commit_has_upkeep(const broker *b, int64_t now_ms) {
    return agenda_next_due_ms(b) <= now_ms || write_set_has_erasing(b) ||
           dedup_dirty(b->dedup, now_ms);
}

static void apply_deadlines(broker *b, const write_set *w) {
    for (size_t i = 0; i < w->claims.count; i++) {
        const claim_row *row = &w->claims.items[i];
        if (row->present && row->due_ms)
            agenda_due_by(b, TIMER_DELAY, row->due_ms);
        else
            agenda_due_by(b, TIMER_EXPIRY, row->expires_ms);
    }
    for (size_t i = 0; i < w->promotions.count; i++) {
        const promotion *move = &w->promotions.items[i];
        agenda_due_by(b, TIMER_EXPIRY, move->expires_ms);
        claim_note_change(move->queue, move->key);
        claim_note_change(move->queue, move->new_key);
        cursor_offer(move->queue, move->new_key, ALL_SLOTS);
    }
}

static void apply(broker *b, write_set *w) {
    if (w->claims.count || w->settled.first)
        health_recover(b);
    dedup_committed(b->dedup);
    quota_committed(b);
    hold_log_committed(b);
    for (size_t i = 0; i < w->queues.count; i++) {
        queue *q = w->queues.items[i];
        q->saved = q->saving;
        q->has_row |= q->writing_row;
        q->in_commit = q->writing_row = false;
    }
    for (size_t i = 0; i < w->arrivals.claims.count; i++) {
        claim *c = w->arrivals.claims.items[i];
        c->storage = CLAIM_STORED;
        c->changed = true;
        c->queue->fresh -= __builtin_popcountll(claim_present(c));
        if (claim_untaken(c))
            cursor_wake(c->queue);
    }
    for (flight *fl = w->settled.first, *next; fl; fl = next) {
        next = fl->next;
        flight_committed(fl);
    }
    w->settled.first = NULL;
    apply_deadlines(b, w);
    packer_release(b, &w->arrivals);
    for (confirm *c = errands_end(&w->errands), *next; c; c = next) {
        next = c->next;
        commit_confirm(c);
    }
    // One that a reader has pinned meanwhile has no row now, and goes with a later commit.
    for (size_t i = 0; i < w->erased; i++) {
        queue *q = w->erasing.items[i];
        q->has_row = false;
        if (q->pins || q->claims.count)
            continue;
        cursor_forget_queue(q);
        catalog_free(q);
    }
}

static void void_claim(claim *c) {
    queue *q = c->queue;
    for (uint64_t slots = claim_present(c); slots; slots &= slots - 1) {
        const message *m = c->segment->messages[FIRST_SLOT(slots)];
        int64_t group = group_hash(m);
        loan_source source;
        const lender *l = flight_lent(q, m, &source);
        if (l)
            l->done(l->user, source.token, LOAN_REFUSED);
        cursor_forget_message(q, m, group, PLACE(c->key, FIRST_SLOT(slots)));
        if (group)
            cursor_advance_group(q, group);
        q->fresh--;
        q->tally.enqueued--;
    }
    c->storage = CLAIM_VOID;
    claim_move(c, c->slots[STATE_WAITING], STATE_WAITING, STATE_ABSENT);
    claim_move(c, c->slots[STATE_DELAYED], STATE_DELAYED, STATE_ABSENT);
}

static void undo_taken(broker *b, write_set *w, const fault *why) {
    for (size_t i = 0; i < w->settled.outputs.count; i++)
        free(w->settled.outputs.items[i].message);
    w->settled.outputs.count = 0;
    for (size_t i = 0; i < w->arrivals.claims.count; i++)
        void_claim(w->arrivals.claims.items[i]);
    for (flight *fl = w->settled.first, *next; fl; fl = next) {
        next = fl->next;
        flight_undo(fl);
    }
    w->settled.first = NULL;
    packer_release(b, &w->arrivals);
    for (confirm *c = errands_end(&w->errands), *next; c; c = next) {
        next = c->next;
        c->refused(c, why);
    }
}

// What came in during the failed commit may rest on it, so that goes too. A claim of lent messages
// can be in either half, and is void before any of its flights ends.
static void abandon(broker *b, write_set *w, const fault *why) {
    health_stall(b, why);
    dedup_abandon(b->dedup);
    queue_tables_end_charges(b->tables, NULL, NULL);
    flight_note_undoing(b);
    packer_take(b, &w->arrivals, false);
    undo_taken(b, w, why);
    flight_take_settled(b, &w->settled);
    agenda_take(b, &w->errands);
    undo_taken(b, w, why);
    agenda_set_due(b, TIMER_KEYED, 0); // what it fired, or saw cancelled, is back
    for (size_t i = 0; i < w->ended_delays.count; i++)
        agenda_due_by(b, TIMER_DELAY, w->ended_delays.items[i].due_ms);
    for (size_t i = 0; i < w->queues.count; i++) {
        queue *q = w->queues.items[i];
        q->row_changed |= q->writing_row;
        q->in_commit = q->writing_row = false;
        catalog_touch(q);
    }
    queue_list *touched = catalog_touched(b);
    for (size_t i = 0; i < touched->count; i++)
        touched->items[i]->unwanted = touched->items[i]->reserved = 0;
    if (touched->count)
        agenda_note(b);
}

static size_t count_arrivals(const write_set *w) {
    size_t count = 0;
    for (size_t i = 0; i < w->arrivals.segments.count; i++)
        count += w->arrivals.segments.items[i]->count;
    return count;
}

bool commit_now(broker *b, fault *f) {
    write_set *w = b->write_set;
    agenda_count_commit(b);
    bool committed = store_begin(b->store, f);
    int64_t began_ns = clock_monotonic_ns(), now_ms = clock_steady_ms();
    bool hastening = false;
    if (committed) {
        timers_fire(b, now_ms, &w->ended_delays);
        hastening = haste_serve_breakers(b, &w->haste);
        // A read that fails can take the transaction with it.
        committed = store_begin(b->store, f);
        broker_lock(b);
        write_set_fill(b, now_ms);
        broker_unlock(b);
    }
    committed = committed && write_set_write(b, f) && store_commit(b->store, f);
    if (!committed)
        store_rollback(b->store);
    broker_lock(b);
    size_t arrived = count_arrivals(w);
    if (committed)
        apply(b, w);
    else
        abandon(b, w, f);
    write_set_clear(w);
    gates_end_back_offs(b, now_ms);
    if (!committed)
        w->haste = (haste){.queue = w->haste.queue};
    if (hastening)
        agenda_note(b);
    route_review_room(b);
    broker_unlock(b);
    agenda_note_commit(b, arrived, began_ns);
    return committed;
}

void commit_upkeep(broker *b) {
    store_acquire(b->store);
    commit_now(b, &(fault){0});
    store_release(b->store);
}

void commit_and_keep_writer(broker *b) {
    fault f;
    store_acquire(b->store);
    if (agenda_pending(b) || store_in_transaction(b->store))
        commit_now(b, &f);
}

void commit_catch_up(broker *b) {
    uint64_t commits = agenda_commits(b);
    store_acquire(b->store);
    if (agenda_commits(b) == commits && (agenda_pending(b) || store_in_transaction(b->store)))
        commit_now(b, &(fault){0});
}

void commit_pending(broker *b) {
    if (!agenda_pending(b))
        return;
    commit_catch_up(b);
    store_release(b->store);
}
