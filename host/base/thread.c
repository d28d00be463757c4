#include "base/thread.h"

#include "base/memory.h"

// Whatever `ulimit -s` says: the bound on a listener's recursion counts on it.
#define STACK_BYTES (8 << 20)

static const char *const names[] = {
    [THREAD_NETWORK] = "network",
    [THREAD_API] = "api",
    [THREAD_WORKER] = "worker",
    [THREAD_WATCHDOG] = "watchdog",
    [THREAD_HOUSEKEEPER] = "housekeeper",
    [THREAD_READ_AHEAD] = "read-ahead",
    [THREAD_CHECKPOINT] = "checkpoint",
    [THREAD_OUTBOX] = "outbox",
    [THREAD_ADAPTER] = "adapter",
    [THREAD_POSTGRES] = "postgres",
    [THREAD_LOG] = "log",
};

typedef struct {
    thread_job job;
    void *(*run)(void *user);
    void *user;
} launch;

static void *begin(void *argument) {
    launch l = *(launch *)argument;
    free(argument);
    pthread_setname_np(pthread_self(), names[l.job]);
    return l.run(l.user);
}

bool thread_start(thread_job job, void *(*run)(void *user), void *user, pthread_t *joinable,
                  fault *f) {
    launch *l = NEW(launch);
    *l = (launch){job, run, user};
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    if (!joinable)
        pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    int error = pthread_create(joinable ? joinable : &(pthread_t){0}, &attributes, begin, l);
    pthread_attr_destroy(&attributes);
    if (!error)
        return true;
    free(l);
    return fault_set(f, FAULT_SYSTEM, "cannot start the %s thread: %s", names[job],
                     strerror(error));
}
