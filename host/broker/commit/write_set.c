#include "broker/commit/write_set.h"

#include "broker/delivery/hold_log.h"
#include "broker/delivery/keyed_timers.h"
#include "broker/delivery/route.h"
#include "broker/delivery/steps.h"
#include "broker/queues/catalog.h"
#include "broker/queues/quota.h"

#define SHRINK_FACTOR 4
#define ERASED_QUEUES_MAX 256

static int64_t count_of(uint64_t slots) {
    return __builtin_popcountll(slots);
}

static void involve(write_set *w, queue *q) {
    if (q->in_commit)
        return;
    q->in_commit = true;
    q->saving = q->saved;
    ARRAY_PUSH(w->queues, q);
}

// Routes the settlements' sends. Whatever comes after this is for the next commit.
static void take_pending(broker *b, write_set *w) {
    flight_take_settled(b, &w->settled);
    steps_take(b, &w->settled);
    for (size_t i = 0; i < w->settled.outputs.count; i++) {
        output *out = &w->settled.outputs.items[i];
        route_message(b, out->message, out->checked ? &out->key : NULL);
    }
    w->settled.outputs.count = 0;
    keyed_timers_route(b); // behind the sends, which may withdraw them
    queue_list *touched = catalog_touched(b);
    for (size_t i = 0; i < touched->count; i++) {
        queue *q = touched->items[i];
        involve(w, q);
        q->dirty = false;
        q->reserved = 0;
        q->saving.unwanted += q->unwanted;
        q->unwanted = 0;
    }
    touched->count = 0;
    agenda_take(b, &w->errands);
    packer_take(b, &w->arrivals, true);
}

static void add_settlement(broker *b, const flight *fl, int64_t now_ms) {
    write_set *w = b->write_set;
    claim *c = fl->claim;
    queue *q = c->queue;
    bool noted = c->noted & BIT(fl->slot);
    retry_row row = {.queue = q->id, .place = PLACE(c->key, fl->slot), .attempts = -1};
    if (fl->fate == FATE_RETRY) {
        q->saving.retrying += !noted;
        ARRAY_PUSH(w->retries, (retry_row){row.queue, row.place, fl->attempts, fl->due_ms,
                                           fl->group, fl->holder, bytes_of(fl->error)});
        return;
    }
    if (noted) {
        q->saving.retrying--;
        ARRAY_PUSH(w->retries, row);
    }
    if (c->storage == CLAIM_STORED && !c->slots[STATE_FINISHING])
        ARRAY_PUSH(w->changed, c);
    claim_move(c, BIT(fl->slot), STATE_SETTLED, STATE_FINISHING);
    q->saving.expired += fl->fate == FATE_EXPIRE;
    q->saving.damaged += fl->fate == FATE_DAMAGED;
    // The message itself has left the cache, so it is looked at only where it may be a lent one.
    if (q->kind == DESTINATION_INBOUND && message_has(fl->delivery.message, FIELD_IDENTITY) &&
        fl->fate != FATE_FORGET && fl->fate != FATE_DUPLICATE && !fl->letter)
        dedup_remember(b->dedup, claim_identity(c, fl->slot), now_ms);
}

static void add_claim(write_set *w, const claim *c, int64_t gained) {
    queue_counts *counts = &c->queue->saving;
    counts->depth += gained;
    counts->delayed += c->due_ms ? gained : 0;
    ARRAY_PUSH(w->claims, claim_next_row(c));
}

// The key is about to be on disk, and a read may see it before the commit is applied.
static void note_stored(queue *q, int64_t key) {
    if ((key & POSITION_MASK) > q->saving.position)
        q->saving.position = key & POSITION_MASK;
    if (LANE_OF(key) < LANE_COUNT && key > q->last_stored[LANE_OF(key)])
        q->last_stored[LANE_OF(key)] = key;
}

static uint64_t remaining(const claim *c) {
    return claim_present(c) & ~c->slots[STATE_FINISHING];
}

// A few stragglers, such as retries or messages that no selector wants, must not keep the whole of
// their segment on disk.
static void consider_shrinking(write_set *w, const claim *c) {
    segment *s = c->segment;
    uint64_t left = remaining(c);
    if (!s || !left || left & s->damaged)
        return;
    size_t left_bytes = 0;
    for (uint64_t slots = left; slots; slots &= slots - 1)
        left_bytes += s->messages[FIRST_SLOT(slots)]->size;
    if (left_bytes * SHRINK_FACTOR > (s->shrunk_size ? s->shrunk_size : s->size))
        return;
    s->wanted = left;
    s->shrunk_size = left_bytes;
    s->references++; // its claim may turn thin meanwhile
    ARRAY_PUSH(w->shrunk, s);
}

static void add_claims(write_set *w) {
    for (size_t i = 0; i < w->arrivals.claims.count; i++) {
        claim *c = w->arrivals.claims.items[i];
        c->storage = CLAIM_WRITING;
        c->segment->wanted |= remaining(c);
        if (remaining(c)) {
            add_claim(w, c, count_of(remaining(c)));
            note_stored(c->queue, c->key);
        }
    }
    for (size_t i = 0; i < w->changed.count; i++) {
        const claim *c = w->changed.items[i];
        add_claim(w, c, -count_of(c->slots[STATE_FINISHING]));
        consider_shrinking(w, c);
    }
}

static void add_promotion(broker *b, const claim_row *row) {
    queue *q = catalog_find_id(b, row->queue);
    if (!q)
        return;
    // A resident delayed claim is being purged by this very commit.
    if (claim_resident(q, row->key, row->key + 1)) {
        agenda_due_by(b, TIMER_DELAY, row->due_ms);
        return;
    }
    int64_t new_key = LANE_START(LANE_OF(row->key) - LANE_COUNT) | ++q->last_position;
    involve(b->write_set, q);
    q->saving.delayed -= count_of(row->present);
    note_stored(q, new_key);
    ARRAY_PUSH(b->write_set->promotions, (promotion){q, row->key, new_key, row->expires_ms});
}

static bytes copy_of(const char *text) {
    return (bytes){memory_text(bytes_of(text)), bytes_of(text).len};
}

static void add_queue(write_set *w, queue *q) {
    // Its name tells the next start to keep it.
    const char *name = q->ephemeral || q->dropped ? NULL : q->name;
    if (!q->row_changed && memcmp(&q->saving, &q->saved, sizeof q->saved) == 0)
        return;
    q->row_changed = false;
    q->writing_row = true;
    ARRAY_PUSH(w->queue_rows, (queue_row){q->id, copy_of(name), copy_of(q->topic),
                                          copy_of(q->selector_text), q->saving});
}

static bool erasable(const queue *q) {
    return !q->claims.count && !q->pins && !q->dirty && !q->in_commit;
}

bool write_set_has_erasing(const broker *b) {
    const queue_list *dropped = catalog_dropped(b);
    for (size_t i = dropped->count; i-- > 0;)
        if (erasable(dropped->items[i]))
            return true;
    return false;
}

// Any number of empty ones, and then one that has messages.
static void add_erasures(broker *b, write_set *w) {
    const queue_list *dropped = catalog_dropped(b);
    for (size_t i = dropped->count; i-- > 0 && w->erasing.count < ERASED_QUEUES_MAX;) {
        queue *q = dropped->items[i];
        if (!erasable(q))
            continue;
        ARRAY_PUSH(w->erasing, q);
        if (q->saved.depth)
            break;
    }
}

void write_set_fill(broker *b, int64_t now_ms) {
    write_set *w = b->write_set;
    take_pending(b, w);
    for (const flight *fl = w->settled.first; fl; fl = fl->next)
        add_settlement(b, fl, now_ms);
    add_claims(w);
    for (size_t i = 0; i < w->ended_delays.count; i++)
        add_promotion(b, &w->ended_delays.items[i]);
    for (size_t i = 0; i < w->queues.count; i++)
        add_queue(w, w->queues.items[i]);
    add_erasures(b, w);
    dedup_plan(b->dedup, now_ms);
    hold_log_plan(b);
}

static bool write_segments(write_set *w, queue_tables *tables, fault *f) {
    for (size_t i = 0; i < w->arrivals.segments.count; i++) {
        const segment *s = w->arrivals.segments.items[i];
        if (s->wanted &&
            !(queue_tables_put_segment(tables, segment_encode(s, &w->slots, &w->messages), f) &&
              quota_charge(tables, s, f)))
            return false;
    }
    for (size_t i = 0; i < w->claims.count; i++)
        if (!queue_tables_put_claim(tables, &w->claims.items[i], f))
            return false;
    for (size_t i = 0; i < w->shrunk.count; i++) {
        const segment *s = w->shrunk.items[i];
        bool shrunk = false;
        if (!queue_tables_shrink_segment(tables, segment_encode(s, &w->slots, &w->messages),
                                         &shrunk, f) ||
            (shrunk && !quota_charge(tables, s, f)))
            return false;
    }
    return true;
}

static bool erase_queues(write_set *w, queue_tables *tables, fault *f) {
    for (bool gone = true; gone && w->erased < w->erasing.count; w->erased += gone) {
        const queue *q = w->erasing.items[w->erased];
        if (q->has_row && !queue_tables_erase_queue(tables, q->id, &gone, f))
            return false;
    }
    return true;
}

bool write_set_write(broker *b, fault *f) {
    write_set *w = b->write_set;
    queue_tables *tables = b->tables;
    bool written = dedup_write(b->dedup, f) && hold_log_write(b, f) && keyed_timers_write(b, f) &&
                   steps_write(b, &w->erasing, f) && write_segments(w, tables, f);
    for (size_t i = 0; written && i < w->retries.count; i++) {
        const retry_row *row = &w->retries.items[i];
        written = row->attempts < 0 ? queue_tables_delete_retry(tables, row->queue, row->place, f)
                                    : queue_tables_put_retry(tables, row, f);
    }
    for (size_t i = 0; written && i < w->promotions.count; i++) {
        const promotion *move = &w->promotions.items[i];
        written = queue_tables_move_claim(tables, move->queue->id, move->key, move->new_key, f);
    }
    for (size_t i = 0; written && i < w->queue_rows.count; i++)
        written = queue_tables_put_queue(tables, &w->queue_rows.items[i], f);
    for (size_t i = 0; written && i < w->errands.values.count; i++) {
        const keyed_value *v = &w->errands.values.items[i];
        written = queue_tables_put_value(tables, v->key, v->value, f);
    }
    return written && erase_queues(w, tables, f);
}

void write_set_clear(write_set *w) {
    for (size_t i = 0; i < w->queue_rows.count; i++) {
        free((char *)w->queue_rows.items[i].name.ptr);
        free((char *)w->queue_rows.items[i].topic.ptr);
        free((char *)w->queue_rows.items[i].selector.ptr);
    }
    for (size_t i = 0; i < w->shrunk.count; i++)
        segment_release(w->shrunk.items[i]);
    w->changed.count = w->shrunk.count = w->claims.count = w->retries.count = 0;
    w->queue_rows.count = w->queues.count = w->promotions.count = w->ended_delays.count = 0;
    w->erasing.count = w->erased = 0;
}

void write_set_free(write_set *w) {
    void *blocks[] = {w->arrivals.claims.items, w->arrivals.segments.items,
                      w->settled.outputs.items, w->errands.values.items,
                      w->ended_delays.items,    w->queues.items,
                      w->changed.items,         w->shrunk.items,
                      w->claims.items,          w->retries.items,
                      w->queue_rows.items,      w->promotions.items,
                      w->erasing.items,         w->slots.ptr,
                      w->messages.ptr,          w};
    for (size_t i = 0; i < COUNT_OF(blocks); i++)
        free(blocks[i]);
}
