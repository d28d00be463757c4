#include "postgres/errand.h"

#include "base/clock.h"
#include "base/lock.h"
#include "base/thread.h"

// After the shutdown begins, a statement may take this long; and after that, any wait this long.
#define GRACE_NS (3000 * NS_PER_MS)
#define HURRIED_WAIT_NS (500 * NS_PER_MS)

// Protects every errand's `done` and `dropped`.
static ranked_lock mutex = RANKED_LOCK(LOCK_LEAF);
static pthread_cond_t finished = PTHREAD_COND_INITIALIZER;
static _Atomic int64_t hurried_from_ns = INT64_MAX;
static _Thread_local int64_t longest_wait_ms;

static void let_go(pg_errand *errand, bool *side) {
    lock_take(&mutex);
    *side = true;
    bool last = errand->done && errand->dropped;
    pthread_cond_broadcast(&finished);
    lock_drop(&mutex);
    if (last)
        errand->destroy(errand);
}

static void *run(void *user) {
    pg_errand *errand = user;
    errand->run(errand);
    let_go(errand, &errand->done);
    return NULL;
}

bool pg_errand_start(pg_errand *errand, fault *f) {
    if (thread_start(THREAD_POSTGRES, run, errand, NULL, f))
        return true;
    errand->destroy(errand);
    return false;
}

bool pg_errand_done(pg_errand *errand, bool waits) {
    lock_take(&mutex);
    if (waits && !errand->done)
        lock_wait_until(&finished, &mutex, clock_monotonic_ns() + PG_TICK_MS * NS_PER_MS);
    bool done = errand->done;
    lock_drop(&mutex);
    return done;
}

void pg_errand_drop(pg_errand *errand) {
    let_go(errand, &errand->dropped);
}

void pg_hurry(void) {
    hurried_from_ns = clock_monotonic_ns() + GRACE_NS;
}

void pg_hurry_thread(int64_t wait_ms) {
    longest_wait_ms = wait_ms;
}

bool pg_hurried(int64_t since_ns) {
    int64_t now_ns = clock_monotonic_ns();
    return (now_ns > hurried_from_ns && now_ns - since_ns > HURRIED_WAIT_NS) ||
           (longest_wait_ms && now_ns - since_ns > longest_wait_ms * NS_PER_MS);
}
