// The broker is a set of parts under one lock. Each owns its data, and calls only those before it:
//
//   agenda, health   what awaits a commit; whether the database works
//   queues/          which messages are where: the catalog, claims on segments, arrivals
//   delivery/        who gets which message next, and what becomes of it
//   commit/          making all that durable, and the timers
//
// Their functions expect the lock held, unless they say otherwise. Nothing reads or writes the
// database under it: a function that has to read says that it "lets go of the lock", and its caller
// must expect anything to have changed. The writer is taken before the lock, never under it.
#pragma once

#include "base/lock.h"
#include "broker/types.h"

struct broker {
    ranked_lock lock;
    // These do not change while the broker is open, so they keep off the lock's cache line.
    char apart[64];
    store *store;
    struct queue_tables *tables; // on the writer's connection, for whoever holds the writer
    struct reader *reader;
    struct dedup *dedup;
    int64_t dedup_window_ms;
    struct scratch *scratch;
    body_preparer *prepare;

    struct agenda *agenda;
    struct health *health;
    struct catalog *catalog;
    struct read_ahead *read_ahead;
    struct quotas *quotas;
    struct packer *packer;
    struct flights *flights;
    struct router *router;
    struct gates *gates;
    struct hold_log *hold_log;
    struct keyed_timers *keyed_timers;
    struct steps *steps;
    struct write_set *write_set;
    struct housekeeper *housekeeper;
};

static inline void broker_lock(broker *b) {
    lock_take(&b->lock);
}

static inline void broker_unlock(broker *b) {
    lock_drop(&b->lock);
}
