#include "broker/delivery/keyed_timers.h"

#include "broker/agenda.h"
#include "broker/delivery/batch.h"
#include "broker/delivery/flight.h"
#include "broker/delivery/route.h"
#include "broker/health.h"
#include "broker/queues/catalog.h"
#include "broker/queues/loader.h"
#include "message/dead_letter.h"

#define TIMERS_PER_COMMIT 2048
#define BYTES_PER_COMMIT ((size_t)4 << 20)

typedef struct {
    int64_t id;
    timer_spot spot;
} firing;

// What the commit in progress fires. It belongs to the writer's holder.
typedef struct keyed_timers {
    ARRAY(message *) messages; // until they are routed
    ARRAY(firing) firings;     // by message
    dedup_key *keys;           // as a consignment's
} keyed_timers;

keyed_timers *keyed_timers_open(broker *b, fault *f) {
    queue_tables_tidy_timers(b->tables, store_timers(b->store));
    return timer_table_load(store_timers(b->store), f) ? NEW(keyed_timers) : NULL;
}

void keyed_timers_close(keyed_timers *k) {
    if (!k)
        return;
    free(k->messages.items);
    free(k->firings.items);
    free(k);
}

static message *set_aside(bytes remains) {
    draft d = {0};
    message *stand_in = dead_letter_stand_in(remains);
    dead_letter letter = {DAMAGED_QUEUE, .reason = BYTES("damaged on disk while it was a timer")};
    message *dead = dead_letter_make(&d, BYTES(""), stand_in, &letter);
    free(stand_in);
    draft_free(&d);
    return dead;
}

typedef struct {
    keyed_timers *timers;
    int64_t now_ms;
    int64_t skew_ms; // the steady clock less the wall clock
    size_t bytes;
    int64_t next_ms; // of the first that is left
} reading;

static bool collect(const timer_row *row, void *user) {
    reading *r = user;
    keyed_timers *k = r->timers;
    if (row->due_ms > r->now_ms || k->messages.count == TIMERS_PER_COMMIT ||
        r->bytes >= BYTES_PER_COMMIT) {
        r->next_ms = row->due_ms;
        return false;
    }
    message *m = row->damaged ? NULL : message_from_record(row->record);
    if (m)
        message_restamp(m, row->due_ms - r->skew_ms, r->skew_ms);
    ARRAY_PUSH(k->messages, m ? m : set_aside(row->record));
    ARRAY_PUSH(k->firings, (firing){.id = row->id});
    r->bytes += row->record.len;
    return true;
}

bool keyed_timers_read_due(broker *b, int64_t now_ms, fault *f) {
    keyed_timers *k = b->keyed_timers;
    reading r = {k, now_ms, clock_steady_ms() - clock_wall_ms(), .next_ms = INT64_MAX};
    k->firings.count = 0;
    bool read = timer_table_each(store_timers(b->store), collect, &r, f);
    consignment c = {k->messages.items, k->messages.count, NULL};
    broker_lock(b);
    read = read && route_look_up(b, &c, NO_BYTES, f);
    if (read)
        agenda_set_due(b, TIMER_KEYED, r.next_ms);
    broker_unlock(b);
    k->keys = c.keys;
    while (!read && k->messages.count)
        free(k->messages.items[--k->messages.count]);
    return read;
}

void keyed_timers_route(broker *b) {
    keyed_timers *k = b->keyed_timers;
    consignment c = {k->messages.items, k->messages.count, k->keys};
    k->firings.count = c.count;
    for (size_t i = 0; i < c.count; i++) {
        const segment *home = route_message(b, c.messages[i], route_key(&c, i));
        if (home)
            k->firings.items[i].spot = (timer_spot){home->id, home->count - 1};
    }
    k->messages.count = 0;
    free(k->keys);
    k->keys = NULL;
}

bool keyed_timers_write(broker *b, fault *f) {
    const keyed_timers *k = b->keyed_timers;
    for (size_t i = 0; i < k->firings.count; i++) {
        const firing *each = &k->firings.items[i];
        if (!timer_table_fire(store_timers(b->store), each->id, each->spot, f))
            return false;
    }
    return true;
}

void keyed_timers_note_due(broker *b, int64_t due_ms) {
    if (due_ms >= agenda_due_ms(b, TIMER_KEYED))
        return;
    broker_lock(b);
    agenda_set_due(b, TIMER_KEYED, due_ms);
    broker_unlock(b);
}

timer_spot keyed_timers_spot(const delivery *d) {
    const flight *fl = FLIGHT_OF(d);
    return (timer_spot){fl->claim->segment_id, fl->slot};
}

// Its withdrawal may not be committed yet, so this is undone if the open transaction is lost.
static void drop(flight *fl) {
    fl->wrote = true;
    flight_finish(fl, FATE_REMOVE);
}

typedef ARRAY(flight *) flight_list;

static bool find_withdrawn(broker *b, delivery *d, flight_list *found, fault *f) {
    for (; d; d = d->companion) {
        bool withdrawn = false;
        if (message_has(d->message, FIELD_TIMER_KEY) &&
            !timer_table_is_withdrawn(store_timers(b->store), keyed_timers_spot(d), &withdrawn, f))
            return false;
        if (withdrawn)
            ARRAY_PUSH(*found, FLIGHT_OF(d));
    }
    return true;
}

bool keyed_timers_screen(flight *fl) {
    consumer *c = fl->consumer;
    broker *b = c->broker;
    flight_list withdrawn = {0};
    fault f;
    if (!writer_try(store_writer(b->store)))
        writer_take_share(store_writer(b->store), NULL);
    bool read = find_withdrawn(b, &fl->delivery, &withdrawn, &f);
    bool kept = read && !withdrawn.count;
    if (!kept) {
        broker_lock(b);
        if (!read)
            health_stall(b, &f);
        size_t count = read && !batch_is_stale(fl) ? withdrawn.count : 0;
        batch_return_but(fl, withdrawn.items, count);
        for (size_t i = 0; i < count; i++)
            drop(withdrawn.items[i]);
        c->ready(c->user);
        broker_unlock(b);
    }
    store_release(b->store);
    free(withdrawn.items);
    return !kept;
}

typedef struct {
    broker *broker;
    unsigned slot;
    bytes key;
} recall;

static bool recall_copy(const claim_row *row, void *user) {
    const recall *r = user;
    if (!(row->present & BIT(r->slot)))
        return true;
    broker_lock(r->broker);
    queue *q = catalog_find_id(r->broker, row->queue);
    claim *c;
    if (q && !q->dropped && loader_find(q, row->key, row->key + 1, LOAD_ON_READER, &c) && c) {
        if (claim_untaken(c) & BIT(r->slot) &&
            bytes_equal(message_field(c->segment->messages[r->slot], FIELD_TIMER_KEY), r->key))
            drop(flight_begin(c, r->slot, NULL));
        claim_unpin(c);
    }
    broker_unlock(r->broker);
    return true;
}

void keyed_timers_recall(broker *b, timer_spot spot, bytes key) {
    fault f;
    if (queue_tables_each_claim_on(b->tables, spot.segment, recall_copy,
                                   &(recall){b, spot.slot, key}, &f))
        return;
    broker_lock(b);
    health_stall(b, &f);
    broker_unlock(b);
}
