// Mutexes with ranks. A thread takes them in the order of this list, which is what rules out
// deadlock; builds with MOONBEAN_CHECK_LOCKS abort at the first take that breaks it.
#pragma once

#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>

typedef enum {
    LOCK_LOOP_HOLDERS,
    LOCK_SERVERS,
    LOCK_BACKUP,
    LOCK_READER, // the broker's connections for reading
    LOCK_BROKER,
    LOCK_LINKS,
    LOCK_WATCHDOG,
    LOCK_POOL,
    // While it holds one of these, a thread takes no other lock but the log's.
    LOCK_LEAF,
    LOCK_LOG,
} lock_rank;

typedef struct {
    pthread_mutex_t mutex;
    lock_rank rank;
} ranked_lock;

#define RANKED_LOCK(rank)                                                                          \
    { PTHREAD_MUTEX_INITIALIZER, rank }
// For a lock that is held for so short a time that spinning beats sleeping.
#define SPINNING_LOCK(rank)                                                                        \
    { PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP, rank }

void lock_take(ranked_lock *l);
void lock_drop(ranked_lock *l);
void lock_wait(pthread_cond_t *condition, ranked_lock *l);
// Gives up at a time on the monotonic clock.
void lock_wait_until(pthread_cond_t *condition, ranked_lock *l, int64_t deadline_ns);
// For what may wait for the disk or the writer: the thread holds no lock of this rank or later.
void lock_assert_none_from(lock_rank rank);
