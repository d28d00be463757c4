#include "store/read_gate.h"

#include "base/clock.h"
#include "base/lock.h"
#include "base/memory.h"

#include <stdatomic.h>
#include <xxhash.h>

#define SLOW_READ_NS (20 * NS_PER_MS)
#define SHUT_FOR_NS (1000 * NS_PER_MS)
// Statements are told apart by a hash. One that is taken for another only waits when it need not.
#define KINDS 1024

struct read_gate {
    atomic_bool ever_slow[KINDS];

    ranked_lock lock; // guards the rest
    pthread_cond_t opened;
    bool shut;
    int slow_reads;
    int64_t opens_ns; // if it is shut and there are no slow reads
};

read_gate *read_gate_new(void) {
    read_gate *g = NEW(read_gate);
    g->lock = (ranked_lock)RANKED_LOCK(LOCK_LEAF);
    pthread_cond_init(&g->opened, NULL);
    return g;
}

void read_gate_free(read_gate *g) {
    pthread_cond_destroy(&g->opened);
    free(g);
}

static void wait_until_open(read_gate *g) {
    while (g->shut) {
        int64_t now_ns = clock_monotonic_ns();
        if (g->slow_reads == 0 && now_ns >= g->opens_ns)
            g->shut = false;
        else
            lock_wait_until(&g->opened, &g->lock,
                            g->slow_reads ? now_ns + SHUT_FOR_NS : g->opens_ns);
    }
}

gated_read read_gate_enter(read_gate *g, bytes statement) {
    gated_read read = {.kind = XXH3_64bits(statement.ptr, statement.len) % KINDS};
    read.slow = g->ever_slow[read.kind];
    if (read.slow) {
        lock_take(&g->lock);
        wait_until_open(g);
        g->slow_reads++;
        lock_drop(&g->lock);
    }
    read.began_ns = clock_monotonic_ns();
    return read;
}

void read_gate_leave(read_gate *g, const gated_read *read) {
    int64_t now_ns = clock_monotonic_ns();
    if (read->slow) {
        lock_take(&g->lock);
        g->slow_reads--;
        g->opens_ns = now_ns + SHUT_FOR_NS;
        lock_drop(&g->lock);
    } else if (now_ns - read->began_ns >= SLOW_READ_NS) {
        g->ever_slow[read->kind] = true;
    }
}

void read_gate_set_shut(read_gate *g, bool shut) {
    lock_take(&g->lock);
    g->shut = shut;
    g->opens_ns = clock_monotonic_ns() + SHUT_FOR_NS;
    pthread_cond_broadcast(&g->opened);
    lock_drop(&g->lock);
}

bool read_gate_has_slow_reads(read_gate *g) {
    lock_take(&g->lock);
    bool any = g->slow_reads > 0;
    lock_drop(&g->lock);
    return any;
}
