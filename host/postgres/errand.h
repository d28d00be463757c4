// Runs one of libpq's blocking calls on a thread of its own, so that its caller can give up on it.
// Version 15 can neither resolve a name nor cancel a statement in any other way.
#pragma once

#include "base/fault.h"

#include <stdatomic.h>
#include <stdint.h>

// How often a wait looks at its `stop`.
#define PG_TICK_MS 20

typedef struct pg_errand {
    void (*run)(struct pg_errand *self);
    void (*destroy)(struct pg_errand *self); // by whichever side is the last to let go
    // Private.
    bool done, dropped;
} pg_errand;

// If this fails it has destroyed the errand.
bool pg_errand_start(pg_errand *errand, fault *f);
// Whether it has run, after waiting for at most a tick if asked to.
bool pg_errand_done(pg_errand *errand, bool waits);
void pg_errand_drop(pg_errand *errand);

// For shutdown: no wait that is or will be under way may last long.
void pg_hurry(void);
// Bounds each of this thread's waits, until it is called with 0.
void pg_hurry_thread(int64_t wait_ms);
// Whether a wait that began at this time on the monotonic clock must end for either reason.
bool pg_hurried(int64_t since_ns);
