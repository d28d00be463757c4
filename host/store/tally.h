// Counts that follow the writer's transaction: a change shows once it is committed, and is undone
// with its savepoint or its transaction.
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

typedef enum {
    TALLY_TIMERS, // those that are not yet due
    TALLY_STEPS,  // results that are kept
    // Since the host started.
    TALLY_TIMERS_FIRED,
    TALLY_TIMERS_WITHDRAWN, // cancelled or replaced
    TALLY_STEPS_STORED,
    TALLY_KINDS,
} tally_kind;

// Zero-initialise it. Any thread may read `committed`; the rest belongs to the writer's holder.
typedef struct {
    _Atomic int64_t committed[TALLY_KINDS];
    int64_t open[TALLY_KINDS], at_savepoint[TALLY_KINDS];
} store_tally;

static inline void tally_savepoint(store_tally *t) {
    memcpy(t->at_savepoint, t->open, sizeof t->open);
}

static inline void tally_undo_savepoint(store_tally *t) {
    memcpy(t->open, t->at_savepoint, sizeof t->open);
}

static inline void tally_end_transaction(store_tally *t, bool committed) {
    for (tally_kind kind = 0; kind < TALLY_KINDS; kind++) {
        if (committed && t->open[kind])
            t->committed[kind] += t->open[kind];
        t->open[kind] = 0;
    }
}
