// What producers send: the part of broker.h that admits, routes and confirms it.
#include "broker/broker.h"

#include "broker/agenda.h"
#include "broker/commit/commit.h"
#include "broker/delivery/batch.h"
#include "broker/delivery/flight.h"
#include "broker/delivery/route.h"
#include "broker/health.h"
#include "broker/queues/packer.h"
#include "broker/queues/quota.h"
#include "broker/queues/repeats.h"
#include "store/reader.h"

#include <inttypes.h>
#include <semaphore.h>

// A smaller submission is not worth a block of prepared bodies.
#define FEWEST_PREPARED 16

bool broker_explain_no_room(fault_code code, uint64_t free_bytes, fault *f) {
    return fault_set(f, code,
                     "it needs more than the %" PRIu64 " MiB that are free on the database's disk",
                     free_bytes >> 20);
}

bool broker_has_disk_for(broker *b, uint64_t file_bytes, uint64_t message_bytes,
                         uint64_t taken_bytes, fault *f) {
    uint64_t needed_bytes = file_bytes + message_bytes;
    if (needed_bytes < BROKER_LARGE_BYTES || (!taken_bytes && health_disk_low(b)))
        return true;
    uint64_t room_bytes = store_room(b->store, NULL);
    // Messages can go into the file's free pages, but pass through the WAL first.
    if (room_bytes >= needed_bytes + message_bytes ||
        (room_bytes >= needed_bytes && reader_room(b->reader) >= needed_bytes + message_bytes))
        return true;
    return room_bytes + taken_bytes < BROKER_LARGE_BYTES ||
           broker_explain_no_room(FAULT_NO_SPACE, room_bytes + taken_bytes, f);
}

// Whether its producer has given up the wait for the disk.
static bool needs_no_commit(const submission *s) {
    for (size_t i = 0; i < s->message_count; i++)
        if (s->messages[i]->persistent || message_has(s->messages[i], FIELD_DEDUP_ID))
            return false;
    return s->message_count > 0 && s->settlement_count == 0 && s->value_count == 0;
}

// Just after a failure, taking more would only fail the next commit, and the handlers with it.
static bool admit(broker *b, const submission *s, const consignment *c, fault *f) {
    return health_works(b, f) && (s->value_count || health_has_room(b, f)) &&
           (!s->quota_bytes || quota_admits(b, s->messages, s->message_count, s->quota_bytes, f)) &&
           (s->overfills || route_admit(b, c, ROOM_CHECK, f));
}

static bool send_all(broker *b, const submission *s, consignment *c, prepared_bodies *bodies,
                     fault *f) {
    if (!route_look_up(b, c, s->dedup_id, f))
        return false;
    if (s->earlier_failure && s->earlier_failure->code) {
        *f = *s->earlier_failure;
        return false;
    }
    const dedup_key *whole = s->dedup_id.ptr ? &c->keys[c->count] : NULL;
    if (whole && repeats_seen(b, whole, false)) {
        for (size_t i = 0; i < s->message_count; i++)
            route_drop_duplicate(b, s->messages[i]);
        if (s->repeated)
            *s->repeated = true;
        return true;
    }
    if (!admit(b, s, c, f))
        return false;
    if (whole)
        repeats_seen(b, whole, true);
    for (size_t i = 0; i < s->message_count; i++) {
        segment *home = route_message(b, s->messages[i], route_key(c, i));
        if (home && bodies)
            segment_add_prepared(home, home->count - 1, bodies, i);
    }
    return true;
}

static prepared_bodies *prepare_arrivals(broker *b, const submission *s) {
    if (s->message_count < FEWEST_PREPARED)
        return NULL;
    broker_lock(b);
    bool pays = prepared_spend(packer_gauge(b), s->message_count);
    broker_unlock(b);
    return pays ? prepared_make(b->prepare, s->messages, s->message_count) : NULL;
}

static void await_commit(broker *b, const submission *s, bool unconfirmed) {
    for (size_t i = 0; i < s->settlement_count; i++)
        batch_settle(FLIGHT_OF(s->settlements[i].delivery), &s->settlements[i].verdict);
    for (size_t i = 0; i < s->value_count; i++)
        agenda_put_value(b, s->values[i]);
    if (s->confirm && unconfirmed)
        commit_confirm(s->confirm);
    if (s->confirm && !unconfirmed)
        agenda_confirm(b, s->confirm);
    else if (s->message_count)
        agenda_hurry(b);
}

bool broker_submit(broker *b, const submission *s, fault *f) {
    uint64_t message_bytes = 0;
    for (size_t i = 0; i < s->message_count; i++)
        message_bytes += s->messages[i]->size;
    if (!broker_has_disk_for(b, 0, message_bytes, 0, f))
        return false;
    bool unconfirmed = needs_no_commit(s) && !packer_congested(b);
    prepared_bodies *bodies = prepare_arrivals(b, s);
    consignment c = {s->messages, s->message_count, NULL};
    broker_lock(b);
    bool accepted = s->message_count == 0 || send_all(b, s, &c, bodies, f);
    prepared_release(bodies);
    if (accepted)
        await_commit(b, s, unconfirmed);
    broker_unlock(b);
    free(c.keys);
    return accepted;
}

typedef struct {
    confirm confirm;
    sem_t done;
    fault *fault;
    const commit_proof *proof;
} waiter;

static void wake_committed(confirm *c, const commit_proof *proof) {
    waiter *w = CONTAINER_OF(c, waiter, confirm);
    w->proof = proof;
    sem_post(&w->done);
}

static void wake_refused(confirm *c, const fault *why) {
    waiter *w = CONTAINER_OF(c, waiter, confirm);
    *w->fault = *why;
    sem_post(&w->done);
}

bool broker_submit_and_wait(broker *b, const submission *s, fault *f) {
    waiter w = {.confirm = {.committed = wake_committed, .refused = wake_refused}, .fault = f};
    submission awaited = *s;
    awaited.confirm = &w.confirm;
    lock_assert_none_from(LOCK_READER);
    sem_init(&w.done, 0, 0);
    if (broker_submit(b, &awaited, f)) {
        while (sem_wait(&w.done) != 0) {
        }
    } else {
        for (size_t i = 0; i < s->message_count; i++)
            free(s->messages[i]);
    }
    sem_destroy(&w.done);
    return w.proof != NULL;
}

bool broker_has_room(broker *b, message *m) {
    fault f;
    consignment c = {&m, 1, NULL};
    broker_lock(b);
    bool fits = (route_look_up(b, &c, NO_BYTES, &f) && route_admit(b, &c, ROOM_CHECK, &f)) ||
                f.code != FAULT_FULL;
    broker_unlock(b);
    free(c.keys);
    return fits;
}

bool broker_admits(broker *b, message **messages, size_t count) {
    fault f;
    consignment c = {messages, count, NULL};
    broker_lock(b);
    bool admitted = route_look_up(b, &c, NO_BYTES, &f) && admit(b, &(submission){0}, &c, &f);
    broker_unlock(b);
    free(c.keys);
    return admitted;
}

bool broker_congested(broker *b) {
    return packer_congested(b);
}
