#include "pool/pool.h"

#include "base/clock.h"
#include "pool/scheduling/scheduler.h"

// After an unclean end, a message that kills the host must be stored before it runs: one that was
// never confirmed comes back under a new id, and would never be recognised.
#define STORE_FIRST_MS 60000

pool *pool_open(broker *b, const pool_options *options) {
    pool *p = NEW(pool);
    *p = (pool){
        .services = {b, options->surroundings},
        .lock = RANKED_LOCK(LOCK_POOL),
        .changed = PTHREAD_COND_INITIALIZER,
    };
    if (options->crash_file && crash_file_open(options->crash_file))
        broker_store_first(b, STORE_FIRST_MS);
    return p;
}

surroundings *pool_surroundings(const pool *p) {
    return p->services.surroundings;
}

static bool is_idle(const pool *p) {
    return p->sleeping == p->workers;
}

void pool_stop(pool *p) {
    crash_file_begin_shutdown();
    // No timeout would end a handler's wait for another program's lock.
    transactions_stop_waiting(p->services.broker);
    lock_take(&p->lock);
    for (listener *l = p->listeners; l; l = l->hh.next) {
        l->draining = true;
        scheduler_review(l);
    }
    pthread_cond_broadcast(&p->changed);
    while (!is_idle(p))
        lock_wait(&p->changed, &p->lock);
    lock_drop(&p->lock);
}

void pool_close(pool *p) {
    pool_stop(p);
    fault f;
    while (p->listeners)
        pool_undeploy(p, p->listeners->name, &f); // NOLINT(clang-analyzer-unix.Malloc)
    lock_take(&p->lock);
    scheduler_stop(p);
    lock_drop(&p->lock);
    crash_file_close();
    pthread_cond_destroy(&p->changed);
    free(p);
}

listener *pool_find(pool *p, const char *name, fault *f) {
    listener *l;
    HASH_FIND_STR(p->listeners, name, l);
    if (!l)
        fault_set(f, FAULT_NOT_FOUND, "there is no listener named '%s'", name);
    return l;
}

bool pool_pause(pool *p, const char *name, bool paused, fault *f) {
    lock_take(&p->lock);
    listener *l = pool_find(p, name, f);
    if (l) {
        l->paused = paused;
        l->may_have_work = true;
        scheduler_review(l);
    }
    lock_drop(&p->lock);
    if (paused)
        consumer_pause(p->services.broker, name);
    return l;
}

void pool_read_status(pool *p, void (*visit)(const listener_status *, void *user), void *user) {
    lock_take(&p->lock);
    for (const listener *l = p->listeners; l; l = l->hh.next) {
        listener_status status = {
            .name = bytes_of(l->name),
            .path = bytes_of(l->script->main.path),
            .destination = bytes_of(l->script->consumer.destination),
            .last_error = {l->last_error.ptr, l->last_error.len},
            .last_error_ms = l->last_error_ms,
            .state = l->draining                ? "draining"
                     : l->paused                ? "paused"
                     : l->strays >= MOST_STRAYS ? "held"
                                                : "running",
            .instances = l->instances,
            .busy = l->busy,
            .strays = l->strays,
            .max_session = l->script->max_session,
            .tally = l->tally,
            .server = l->script->server,
            .trouble = l->trouble,
            .retry_ms = clock_wall_ms() + (l->retry_ns - clock_monotonic_ns()) / NS_PER_MS,
        };
        visit(&status, user);
    }
    lock_drop(&p->lock);
}

bool pool_await_idle(pool *p, int64_t timeout_ms) {
    int64_t deadline_ns = clock_monotonic_ns() + timeout_ms * NS_PER_MS;
    bool settled = false;
    lock_take(&p->lock);
    do {
        if (!is_idle(p)) {
            lock_wait_until(&p->changed, &p->lock, deadline_ns);
            continue;
        }
        // A commit lets out sends and retries, which are more work. This one also waits for any
        // that another thread has begun.
        uint64_t slices = p->slices;
        lock_drop(&p->lock);
        transactions_flush(p->services.broker);
        lock_take(&p->lock);
        settled = is_idle(p) && p->slices == slices;
    } while (!settled && clock_monotonic_ns() < deadline_ns);
    lock_drop(&p->lock);
    return settled;
}
