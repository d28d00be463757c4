// Every thread of the host starts here, named for its job. docs/architecture.md says what each
// does.
#pragma once

#include "base/fault.h"

#include <pthread.h>

typedef enum {
    THREAD_NETWORK,
    THREAD_API,
    THREAD_WORKER,
    THREAD_WATCHDOG,
    THREAD_HOUSEKEEPER,
    THREAD_READ_AHEAD,
    THREAD_CHECKPOINT,
    THREAD_OUTBOX,
    THREAD_ADAPTER,
    THREAD_POSTGRES,
    THREAD_LOG,
} thread_job;

// With no `joinable` to fill in, the thread is detached.
bool thread_start(thread_job job, void *(*run)(void *user), void *user, pthread_t *joinable,
                  fault *f);
