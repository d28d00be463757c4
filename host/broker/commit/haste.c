#include "broker/commit/haste.h"

#include "broker/agenda.h"
#include "broker/delivery/flight.h"
#include "broker/delivery/gates.h"
#include "broker/health.h"
#include "broker/queues/catalog.h"
#include "broker/queues/loader.h"

#define STEP_RETRIES 1024
#define STEP_BYTES ((size_t)4 << 20)

typedef struct {
    broker *broker;
    haste *haste;
    size_t rows, bytes;
} step;

// It lets go of the lock.
static void hasten(step *s, const retry_row *row) {
    queue *q = catalog_find_id(s->broker, row->queue);
    int64_t key = KEY_OF(row->place);
    claim *c;
    if (!q || q->dropped || !loader_find(q, key, key + 1, LOAD_ON_READER, &c) || !c)
        return;
    flight_set_aside_damaged(c);
    // The claim stays in memory until the commit.
    s->bytes += c->slots[STATE_SETTLED] ? 0 : c->segment->size;
    if (c->slots[STATE_RETRYING] & BIT(SLOT_OF(row->place))) {
        flight_hasten(c, SLOT_OF(row->place), row->error);
        s->haste->count++;
    }
    claim_unpin(c);
}

static bool visit(const retry_row *row, void *user) {
    step *s = user;
    haste *h = s->haste;
    if (row->due_ms > agenda_horizon_ms(s->broker) &&
        (h->snoozes || !flight_is_snooze(row->error))) {
        broker_lock(s->broker);
        hasten(s, row);
        broker_unlock(s->broker);
    }
    h->next_place = row->place + 1;
    h->finished = ++s->rows < STEP_RETRIES && s->bytes < STEP_BYTES;
    return h->finished;
}

bool haste_step(broker *b, haste *h, fault *f) {
    broker_lock(b);
    if (!h->next_place)
        h->count += flight_hasten_settled(b, h->queue, h->snoozes);
    broker_unlock(b);
    h->finished = true;
    bool read = queue_tables_each_retry(b->tables, h->queue, h->next_place, INT64_MAX, visit,
                                        &(step){b, .haste = h}, f);
    broker_lock(b);
    if (!read)
        health_stall(b, f);
    read = read && health_works(b, f);
    broker_unlock(b);
    return read;
}

bool haste_serve_breakers(broker *b, haste *h) {
    if (!h->queue || h->finished) {
        broker_lock(b);
        if (h->finished)
            gates_note_wish_granted(b, h->queue);
        *h = (haste){.queue = gates_take_wish(b)};
        broker_unlock(b);
    }
    if (h->queue && !haste_step(b, h, &(fault){0}))
        *h = (haste){.queue = h->queue};
    return h->queue != 0;
}
