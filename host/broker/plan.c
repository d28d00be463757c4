#include "broker/plan.h"

#include "broker/pending.h"
#include "broker/queue.h"
#include "broker/quota.h"
#include "broker/route.h"
#include "broker/run.h"

#define PROMOTIONS_MAX 1024
#define SHRINK_FACTOR 4
#define POSTPONEMENTS_MAX 8

static int64_t count_of(uint64_t slots) {
    return __builtin_popcountll(slots);
}

static void involve(queue *q) {
    if (q->in_commit)
        return;
    q->in_commit = true;
    q->saving = q->saved;
    ARRAY_PUSH(q->broker->plan.queues, q);
}

// Nothing rests on storing a lent message: it only frees the memory. So a run of them that no
// consumer has reached waits out a few commits, by when it has usually been handled.
static bool may_postpone(const broker *b, const run *r) {
    const segment *s = r->segment;
    return r->queue->feed && !s->owned && !r->taken && s->postponements < POSTPONEMENTS_MAX &&
           !b->congested && !b->store_first_until_ns;
}

static void postpone_lent_runs(broker *b) {
    batch *sealed = &b->writing;
    size_t runs = 0, segments = 0;
    for (size_t i = 0; i < sealed->runs.count; i++) {
        run *r = sealed->runs.items[i];
        r->segment->postponed = may_postpone(b, r);
        if (r->segment->postponed) {
            r->segment->postponements++;
            ARRAY_PUSH(b->open.runs, r);
            pending_queue(r->queue);
        } else {
            sealed->runs.items[runs++] = r;
        }
    }
    for (size_t i = 0; i < sealed->segments.count; i++) {
        segment *s = sealed->segments.items[i];
        if (s->postponed)
            ARRAY_PUSH(b->open.segments, s);
        else
            sealed->segments.items[segments++] = s;
    }
    sealed->runs.count = runs;
    sealed->segments.count = segments;
}

// Routes the settlements' sends, and closes the batch to further arrivals.
static void seal(broker *b) {
    batch *open = &b->open;
    for (size_t i = 0; i < open->outputs.count; i++)
        route_message(b, open->outputs.items[i].message, !open->outputs.items[i].copy);
    open->outputs.count = 0;
    route_close_segments(b);
    for (size_t i = 0; i < b->dirty.count; i++) {
        queue *q = b->dirty.items[i];
        involve(q);
        q->dirty = false;
        q->reserved = 0;
        q->saving.unwanted += q->unwanted;
        q->unwanted = 0;
        memset(q->tails, 0, sizeof q->tails);
    }
    b->dirty.count = 0;
    batch empty = b->writing;
    b->writing = *open;
    *open = empty;
    b->pending_since_ns = 0;
    b->awaited = false;
    b->gauge.waiting = 0;
}

static void plan_settlement(broker *b, const flight *fl, int64_t now_ms) {
    run *r = fl->run;
    queue *q = r->queue;
    bool noted = r->noted & BIT(fl->slot);
    ledger_retry row = {.queue = q->id, .place = PLACE(r->key, fl->slot), .attempts = -1};
    if (fl->fate == FATE_RETRY) {
        q->saving.retrying += !noted;
        ARRAY_PUSH(b->plan.retries, (ledger_retry){row.queue, row.place, fl->attempts, fl->due_ms,
                                                   fl->group, fl->holder, bytes_of(fl->error)});
        return;
    }
    if (noted) {
        q->saving.retrying--;
        ARRAY_PUSH(b->plan.retries, row);
    }
    if (r->state == RUN_STORED && !r->finishing)
        ARRAY_PUSH(b->plan.changed, r);
    r->finishing |= BIT(fl->slot);
    q->saving.expired += fl->fate == FATE_EXPIRE;
    q->saving.damaged += fl->fate == FATE_DAMAGED;
    const dedup_entry *identity = run_identity(r, fl->slot);
    // An active one was looked up when it was taken.
    if (identity && fl->fate != FATE_FORGET && fl->fate != FATE_DUPLICATE &&
        (fl->active || !dedup_seen(b->dedup, identity, now_ms)))
        dedup_remember(b->dedup, *identity, now_ms);
}

static void add_run(broker *b, const run *r, int64_t gained) {
    ledger_counts *counts = &r->queue->saving;
    counts->depth += gained;
    counts->delayed += r->due_ms ? gained : 0;
    ARRAY_PUSH(b->plan.runs, run_row(r));
}

// The run's key is about to be on disk, and the reader may see it before the commit is applied.
static void note_stored(queue *q, int64_t key) {
    if ((key & POSITION_MASK) > q->saving.position)
        q->saving.position = key & POSITION_MASK;
    if (LANE_OF(key) < LANE_COUNT && key > q->last_stored[LANE_OF(key)])
        q->last_stored[LANE_OF(key)] = key;
}

// A few stragglers, such as retries or messages that no selector wants, must not keep the whole of
// their segment on disk.
static void consider_shrinking(broker *b, const run *r) {
    segment *s = r->segment;
    uint64_t left = r->present & ~r->finishing;
    size_t left_bytes = 0;
    for (uint64_t slots = left; slots; slots &= slots - 1)
        left_bytes += s->messages[FIRST_SLOT(slots)]->size;
    if (!left || left & s->damaged || left_bytes * SHRINK_FACTOR > s->size)
        return;
    s->wanted = left;
    s->size = left_bytes;
    ARRAY_PUSH(b->plan.shrunk, s);
}

static void plan_runs(broker *b) {
    for (size_t i = 0; i < b->writing.runs.count; i++) {
        run *r = b->writing.runs.items[i];
        uint64_t left = r->present & ~r->finishing;
        r->state = RUN_WRITING;
        r->segment->wanted |= left;
        if (left) {
            add_run(b, r, count_of(left));
            note_stored(r->queue, r->key);
        }
    }
    for (size_t i = 0; i < b->plan.changed.count; i++) {
        const run *r = b->plan.changed.items[i];
        add_run(b, r, -count_of(r->finishing));
        consider_shrinking(b, r);
    }
}

static bool promote(const ledger_run *row, void *user) {
    broker *b = user;
    queue *q = queue_find_id(b, row->queue);
    // A resident delayed run is being purged by this very commit.
    if (!q || run_resident(q, row->key))
        return true;
    int64_t new_key = LANE_START(LANE_OF(row->key) - LANE_COUNT) | ++q->last_position;
    involve(q);
    q->saving.delayed -= count_of(row->present);
    note_stored(q, new_key);
    ARRAY_PUSH(b->plan.promotions, (promotion){q, row->key, new_key, row->expires_ms});
    return b->plan.promotions.count < PROMOTIONS_MAX;
}

static bytes copy_of(const char *text) {
    return (bytes){memory_text(bytes_of(text)), bytes_of(text).len};
}

static void plan_queue(broker *b, queue *q) {
    // Its name tells the next start to keep it.
    const char *name = q->ephemeral || q->dropped ? NULL : q->name;
    if (!q->row_changed && memcmp(&q->saving, &q->saved, sizeof q->saved) == 0)
        return;
    q->row_changed = false;
    q->writing_row = true;
    ARRAY_PUSH(b->plan.queue_rows, (ledger_queue){q->id, copy_of(name), copy_of(q->topic),
                                                  copy_of(q->selector_text), q->saving});
}

void plan_make(broker *b, int64_t now_ms) {
    seal(b);
    postpone_lent_runs(b);
    for (const flight *fl = b->writing.settled; fl; fl = fl->next)
        plan_settlement(b, fl, now_ms);
    plan_runs(b);
    fault f;
    b->plan.promoting = b->due_ms[TIMER_DELAY] <= now_ms;
    if (b->plan.promoting && !ledger_each_due_run(b->ledger, TIMER_DELAY, now_ms, promote, b, &f))
        pending_stall(b, &f);
    for (size_t i = 0; i < b->plan.queues.count; i++)
        plan_queue(b, b->plan.queues.items[i]);
    b->plan.erasing = queue_next_to_erase(b);
}

bool plan_write(broker *b, fault *f) {
    plan *p = &b->plan;
    ledger *l = b->ledger;
    bool written = true;
    for (size_t i = 0; written && i < b->writing.segments.count; i++) {
        const segment *s = b->writing.segments.items[i];
        written =
            !s->wanted || (ledger_put_segment(l, segment_encode(s, &p->slots, &p->messages), f) &&
                           quota_charge(l, s, f));
    }
    for (size_t i = 0; written && i < p->runs.count; i++)
        written = ledger_put_run(l, &p->runs.items[i], f);
    for (size_t i = 0; written && i < p->shrunk.count; i++) {
        const segment *s = p->shrunk.items[i];
        bool shrunk = false;
        written =
            ledger_shrink_segment(l, segment_encode(s, &p->slots, &p->messages), &shrunk, f) &&
            (!shrunk || quota_charge(l, s, f));
    }
    for (size_t i = 0; written && i < p->retries.count; i++) {
        const ledger_retry *row = &p->retries.items[i];
        written = row->attempts < 0 ? ledger_delete_retry(l, row->queue, row->place, f)
                                    : ledger_put_retry(l, row, f);
    }
    for (size_t i = 0; written && i < p->promotions.count; i++) {
        const promotion *move = &p->promotions.items[i];
        written = ledger_move_run(l, move->queue->id, move->key, move->new_key, f);
    }
    for (size_t i = 0; written && i < p->queue_rows.count; i++)
        written = ledger_put_queue(l, &p->queue_rows.items[i], f);
    return written && (!p->erasing || ledger_erase_queue(l, p->erasing->id, &p->erased, f));
}

void plan_clear(plan *p) {
    for (size_t i = 0; i < p->queue_rows.count; i++) {
        free((char *)p->queue_rows.items[i].name.ptr);
        free((char *)p->queue_rows.items[i].topic.ptr);
        free((char *)p->queue_rows.items[i].selector.ptr);
    }
    p->changed.count = p->shrunk.count = p->runs.count = p->retries.count = 0;
    p->queue_rows.count = p->queues.count = p->promotions.count = 0;
    p->erased = false;
}

void plan_free(plan *p) {
    void *blocks[] = {p->changed.items,    p->shrunk.items, p->runs.items,      p->retries.items,
                      p->queue_rows.items, p->queues.items, p->promotions.items};
    for (size_t i = 0; i < COUNT_OF(blocks); i++)
        free(blocks[i]);
    buffer_free(&p->slots);
    buffer_free(&p->messages);
}
