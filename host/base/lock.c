#include "base/lock.h"

#include <stdio.h>
#include <stdlib.h>

#define NS_PER_S 1000000000

#ifdef MOONBEAN_CHECK_LOCKS
#define CHECKED true
#else
#define CHECKED false
#endif

static _Thread_local unsigned held; // a bit for each rank

void lock_assert_none_from(lock_rank rank) {
    if (!CHECKED || !(held >> rank))
        return;
    fprintf(stderr, "moonbean: lock order: rank %d comes before the held ranks %#x\n", rank, held);
    abort();
}

void lock_take(ranked_lock *l) {
    lock_assert_none_from(l->rank);
    pthread_mutex_lock(&l->mutex);
    if (CHECKED)
        held |= 1U << l->rank;
}

void lock_drop(ranked_lock *l) {
    if (CHECKED)
        held &= ~(1U << l->rank);
    pthread_mutex_unlock(&l->mutex);
}

void lock_wait(pthread_cond_t *condition, ranked_lock *l) {
    lock_assert_none_from(l->rank + 1);
    pthread_cond_wait(condition, &l->mutex);
}

void lock_wait_until(pthread_cond_t *condition, ranked_lock *l, int64_t deadline_ns) {
    lock_assert_none_from(l->rank + 1);
    struct timespec deadline = {deadline_ns / NS_PER_S, deadline_ns % NS_PER_S};
    pthread_cond_clockwait(condition, &l->mutex, CLOCK_MONOTONIC, &deadline);
}
