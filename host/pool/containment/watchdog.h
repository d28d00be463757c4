// The watchdog times every call into a listener's code by sampling it from a thread of its own, so
// a call reads no clock. That thread sleeps while nothing runs.
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

// What a call is doing: any combination of these.
enum {
    WATCH_WRITER = 1,  // it holds the writer
    WATCH_QUEUED = 2,  // it waits for others, and its time does not count
    WATCH_IN_HOST = 4, // it is in the host's own I/O, so it is not stuck however long that takes
};

typedef enum { OVERRUN_NONE, OVERRUN_TIMEOUT, OVERRUN_WRITER_TIMEOUT } overrun;

// One thread's watch. The callbacks run on the watchdog's thread, holding its lock. The last
// comes only before watch_end returns.
typedef struct watch {
    void (*lingers)(struct watch *self); // optional: a call has run a few ms without the writer
    // The call is past a deadline, and has gone on for this long since. Repeated until it ends.
    void (*interrupt)(struct watch *self, overrun cause, int64_t ignored_ns);
    atomic_bool stop; // the call is past a deadline
    // Private, and written by the watched thread.
    _Atomic uint64_t state;
    _Atomic unsigned activity, writer_turn;
    _Atomic int64_t timeout_ms, writer_timeout_ms;
    // Private, and under the watchdog's lock.
    struct watch *prev, *next;
    uint64_t seen_call;
    unsigned seen_writer_turn;
    int64_t spent_ns, writer_ns, ignored_ns;
    overrun cause;
} watch;

void watchdog_add(watch *w);
void watchdog_remove(watch *w);

// The rest is for the watched thread.

void watch_begin(watch *w, int64_t timeout_ms, int64_t writer_timeout_ms);
// Which deadline the call was stopped for, if any.
overrun watch_end(watch *w);
int64_t watch_remaining_ms(watch *w);
// Stops the call now, as its timeout would.
void watch_expire(watch *w);

static inline void watch_mark(watch *w, unsigned set, unsigned cleared) {
    unsigned activity = atomic_load_explicit(&w->activity, memory_order_relaxed);
    atomic_store_explicit(&w->activity, (activity & ~cleared) | set, memory_order_relaxed);
    if (set & WATCH_WRITER)
        atomic_store_explicit(&w->writer_turn,
                              atomic_load_explicit(&w->writer_turn, memory_order_relaxed) + 1,
                              memory_order_relaxed);
}
