#include "broker/queues/packer.h"

#include "broker/agenda.h"
#include "broker/queues/catalog.h"
#include "broker/queues/quota.h"

#define CONGESTED_BYTES ((size_t)32 << 20)
#define POSTPONEMENTS_MAX 8

typedef struct packer {
    arrivals open;
    segment *shared[LANE_COUNT + 1]; // like a queue's `open`, for messages that several claim
    int64_t last_segment_id;
    size_t fresh_bytes; // the commit in progress included
    atomic_bool congested;
    prepare_gauge gauge;
} packer;

packer *packer_open(int64_t last_segment_id) {
    packer *p = NEW(packer);
    p->last_segment_id = last_segment_id;
    return p;
}

void packer_close(packer *p) {
    if (!p)
        return;
    free(p->open.claims.items);
    free(p->open.segments.items);
    free(p);
}

// The messages of a segment share a priority and a delay, so that reading a lane wastes nothing.
static segment *open_segment(packer *p, segment **open, const message *m) {
    // A lent message has waited out its delay with its lender.
    bool delayed = m->delivery_time_ms > m->timestamp_ms && !message_has(m, FIELD_SOURCE);
    // The extra millisecond makes up for the clock's rounding down.
    int64_t due_ms = delayed ? m->delivery_time_ms + m->skew_ms + 1 : 0;
    segment **at = &open[due_ms ? LANE_COUNT : m->priority];
    segment *s = *at;
    if (s && s->count < SEGMENT_SLOTS && s->size + m->size <= SEGMENT_BYTES &&
        s->due_ms == due_ms && s->messages[0]->priority == m->priority)
        return s;
    if (s)
        s->open_at = NULL;
    s = *at = segment_new(++p->last_segment_id);
    s->open_at = at;
    s->due_ms = due_ms;
    ARRAY_PUSH(p->open.segments, s);
    return s;
}

segment *packer_pack(broker *b, queue *only, message *m) {
    packer *p = b->packer;
    segment *s = open_segment(p, only ? only->open : p->shared, m);
    s->messages[s->count++] = m;
    s->size += m->size;
    s->owned |= !message_has(m, FIELD_SOURCE);
    quota_arrive(b, s, m);
    p->fresh_bytes += m->size;
    if (p->fresh_bytes > CONGESTED_BYTES)
        p->congested = true;
    return s;
}

claim *packer_enqueue(queue *q, segment *s) {
    unsigned slot = s->count - 1;
    int lane = LANE_COUNT - 1 - s->messages[slot]->priority + (s->due_ms ? LANE_COUNT : 0);
    claim **tail = &q->tails[s->due_ms ? LANE_COUNT : lane];
    if (!*tail || (*tail)->segment != s) {
        s->references++;
        *tail = claim_new(q, LANE_START(lane) | ++q->last_position, s);
        (*tail)->due_ms = s->due_ms;
        ARRAY_PUSH(q->broker->packer->open.claims, *tail);
        catalog_touch(q);
    }
    claim_move(*tail, BIT(slot), STATE_ABSENT, s->due_ms ? STATE_DELAYED : STATE_WAITING);
    q->fresh++;
    q->tally.enqueued++;
    return *tail;
}

// Nothing rests on storing a lent message: it only frees the memory. So a claim of them that no
// consumer has reached waits out a few commits, by when it has usually been handled.
static bool may_postpone(broker *b, const claim *c) {
    const segment *s = c->segment;
    return !s->owned && claim_untaken(c) == claim_present(c) &&
           s->postponements < POSTPONEMENTS_MAX && !b->packer->congested && !agenda_stores_first(b);
}

void packer_take(broker *b, arrivals *empty, bool postponing) {
    arrivals *open = &b->packer->open;
    size_t claims = 0, segments = 0;
    for (size_t i = 0; i < open->claims.count; i++) {
        claim *c = open->claims.items[i];
        memset(c->queue->tails, 0, sizeof c->queue->tails);
        c->segment->postponed = postponing && may_postpone(b, c);
        if (c->segment->postponed) {
            c->segment->postponements++;
            open->claims.items[claims++] = c;
            catalog_touch(c->queue);
        } else {
            ARRAY_PUSH(empty->claims, c);
        }
    }
    for (size_t i = 0; i < open->segments.count; i++) {
        segment *s = open->segments.items[i];
        if (s->open_at)
            *s->open_at = NULL;
        s->open_at = NULL;
        if (s->postponed)
            open->segments.items[segments++] = s;
        else
            ARRAY_PUSH(empty->segments, s);
    }
    open->claims.count = claims;
    open->segments.count = segments;
    b->packer->gauge.waiting = 0;
}

void packer_release(broker *b, arrivals *taken) {
    packer *p = b->packer;
    for (size_t i = 0; i < taken->segments.count; i++) {
        p->fresh_bytes -= taken->segments.items[i]->size;
        quota_leave(b, taken->segments.items[i]);
        segment_release(taken->segments.items[i]);
    }
    for (size_t i = 0; i < taken->claims.count; i++)
        claim_unpin(taken->claims.items[i]);
    p->congested = p->fresh_bytes > CONGESTED_BYTES;
    taken->claims.count = taken->segments.count = 0;
}

int64_t packer_last_segment_id(const broker *b) {
    return b->packer->last_segment_id;
}

bool packer_congested(const broker *b) {
    return b->packer->congested;
}

prepare_gauge *packer_gauge(broker *b) {
    return &b->packer->gauge;
}
