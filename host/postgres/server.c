#include "postgres/server.h"

#include "base/clock.h"
#include "base/lock.h"
#include "base/log.h"
#include "postgres/dial.h"
#include "postgres/errand.h"

#include <poll.h>

#define SHORTEST_PAUSE_MS 50
#define LONGEST_PAUSE_MS 2000
// A server that has answered this lately is not down, though it may refuse more connections.
#define LATELY_NS (1000 * NS_PER_MS)

struct pg_server {
    char *name;
    _Atomic uint64_t generation, tables_version;
    pg_settings *settings; // NULL if it is not configured
    pipeline *idle;        // the most recently used first
    unsigned idle_count, in_use[PG_USES];
    fault trouble;
    int64_t pause_ms, retry_at_ns; // after trouble, nobody connects until then
    int64_t failed_ns, heard_ns;
    pg_server *next;
};

// Protects the list of servers, and all of each but its name and atomics.
static ranked_lock mutex = RANKED_LOCK(LOCK_LEAF);
static pthread_cond_t released = PTHREAD_COND_INITIALIZER;
static pg_server *servers;

pg_server *pg_server_named(const char *name) {
    lock_take(&mutex);
    pg_server *s = servers;
    while (s && strcmp(s->name, name) != 0)
        s = s->next;
    if (!s) {
        s = NEW(pg_server);
        *s = (pg_server){memory_text(bytes_of(name)), .generation = 1, .next = servers};
        servers = s;
    }
    lock_drop(&mutex);
    return s;
}

const char *pg_server_name(const pg_server *s) {
    return s->name;
}

static void renew(pg_server *s) {
    lock_take(&mutex);
    pipeline *idle = s->idle;
    s->idle = NULL;
    s->idle_count = 0;
    s->generation++;
    lock_drop(&mutex);
    for (pipeline *next; idle; idle = next) {
        next = idle->next_idle;
        pg_hang_up(idle);
    }
}

void pg_server_configure(pg_server *s, const pg_settings *settings) {
    lock_take(&mutex);
    bool same = settings && s->settings ? pg_settings_equal(settings, s->settings)
                                        : settings == s->settings;
    if (!same) {
        free(s->settings);
        s->settings = settings ? pg_settings_copy(settings) : NULL;
        s->trouble.code = FAULT_NONE;
        s->pause_ms = s->retry_at_ns = s->heard_ns = 0;
    }
    lock_drop(&mutex);
    if (!same)
        renew(s);
}

void pg_server_forget_statements(pg_server *s) {
    s->tables_version++;
}

uint64_t pg_server_generation(const pg_server *s) {
    return s->generation;
}

static unsigned pool_size(const pg_server *s) {
    return s->settings ? s->settings->pool_size : 1;
}

unsigned pg_server_pool_size(pg_server *s) {
    lock_take(&mutex);
    unsigned size = pool_size(s);
    lock_drop(&mutex);
    return size;
}

pg_server_status pg_server_report(pg_server *s) {
    lock_take(&mutex);
    unsigned in_use = 0;
    for (size_t use = 0; use < COUNT_OF(s->in_use); use++)
        in_use += s->in_use[use];
    pg_server_status status = {in_use + s->idle_count, in_use, s->heard_ns > 0, s->trouble};
    if (s->failed_ns - s->heard_ns < LATELY_NS)
        status.trouble.code = FAULT_NONE;
    lock_drop(&mutex);
    return status;
}

void pg_servers_stop_waiting(void) {
    pg_hurry();
}

// Under the lock. `e` is NULL after a success.
static void note_attempt(pg_server *s, const pg_error *e) {
    if (!e) {
        if (s->trouble.code)
            log_info("connected to %s", s->name);
        s->trouble.code = FAULT_NONE;
        s->pause_ms = s->retry_at_ns = 0;
        s->heard_ns = clock_monotonic_ns();
        return;
    }
    if (!s->trouble.code || strcmp(s->trouble.text, e->text) != 0)
        log_error("%s", e->text);
    pg_error_fault(e, &s->trouble);
    s->pause_ms = s->pause_ms * 2 + SHORTEST_PAUSE_MS;
    s->pause_ms = s->pause_ms < LONGEST_PAUSE_MS ? s->pause_ms : LONGEST_PAUSE_MS;
    s->failed_ns = clock_monotonic_ns();
    s->retry_at_ns = s->failed_ns + s->pause_ms * NS_PER_MS;
}

static pipeline *open_connection(pg_server *s, const atomic_bool *stop, pg_error *e) {
    pg_settings *settings = NULL;
    lock_take(&mutex);
    uint64_t generation = s->generation;
    if (!s->settings)
        pg_error_set(e, PG_LOST, "the configuration has no PostgreSQL connection %s", s->name);
    else if (clock_monotonic_ns() < s->retry_at_ns)
        pg_error_set(e, PG_LOST, "%s", s->trouble.text);
    else
        settings = pg_settings_copy(s->settings);
    lock_drop(&mutex);
    if (!settings)
        return NULL;
    pg_error cause;
    int64_t since_ns = clock_monotonic_ns();
    pipeline *p = pg_dial(s, s->name, settings, stop, &cause);
    if (p)
        p->public.generation = generation;
    else
        pg_error_set(e, PG_LOST, "cannot connect to %s: %s", s->name, cause.text);
    lock_take(&mutex);
    bool gave_up = (stop && *stop) || pg_hurried(since_ns);
    if (generation == s->generation && (p || !gave_up))
        note_attempt(s, p ? NULL : e);
    lock_drop(&mutex);
    return p;
}

// One that has something to say while it is idle has been closed by the server.
static pipeline *take_idle(pg_server *s) {
    for (;;) {
        lock_take(&mutex);
        pipeline *p = s->idle;
        if (p) {
            s->idle = p->next_idle;
            s->idle_count--;
        }
        lock_drop(&mutex);
        if (!p || poll(&(struct pollfd){libpq.PQsocket(p->conn), POLLIN, 0}, 1, 0) == 0)
            return p;
        pg_hang_up(p);
    }
}

static bool may_wait(const atomic_bool *stop, int64_t since_ns) {
    return !(stop && *stop) && !pg_hurried(since_ns) &&
           clock_monotonic_ns() - since_ns < PG_PATIENCE_MS * NS_PER_MS;
}

static bool reserve(pg_server *s, pg_use use, const atomic_bool *stop, int64_t since_ns,
                    pg_error *e) {
    lock_take(&mutex);
    bool room;
    while (!(room = s->in_use[use] < pool_size(s)) && may_wait(stop, since_ns))
        lock_wait_until(&released, &mutex, clock_monotonic_ns() + PG_TICK_MS * NS_PER_MS);
    s->in_use[use] += room;
    lock_drop(&mutex);
    return room ||
           pg_error_set(e, PG_LOST, "all the connections to %s are in use: see poolSize", s->name);
}

// Returns whether it has kept `reusable`, which may be NULL.
static bool unreserve(pg_server *s, pg_use use, pipeline *reusable) {
    lock_take(&mutex);
    bool kept = reusable && reusable->public.generation == s->generation;
    if (kept) {
        s->heard_ns = reusable->heard ? clock_monotonic_ns() : s->heard_ns;
        reusable->next_idle = s->idle;
        s->idle = reusable;
        s->idle_count++;
    }
    s->in_use[use]--;
    pthread_cond_broadcast(&released);
    lock_drop(&mutex);
    return kept;
}

// When the server refuses another connection, one of those that it is serving will do.
static bool await_release(pg_server *s) {
    lock_take(&mutex);
    int64_t now_ns = clock_monotonic_ns();
    bool hopeful = now_ns - s->heard_ns < LATELY_NS;
    if (hopeful && !s->idle)
        lock_wait_until(&released, &mutex, now_ns + PG_TICK_MS * NS_PER_MS);
    lock_drop(&mutex);
    return hopeful;
}

pg_connection *pg_take(pg_server *s, pg_use use, const atomic_bool *stop, pg_error *e) {
    int64_t since_ns = clock_monotonic_ns();
    if (!reserve(s, use, stop, since_ns, e))
        return NULL;
    pipeline *p;
    while (!(p = take_idle(s)) && !(p = open_connection(s, stop, e)) && may_wait(stop, since_ns) &&
           await_release(s)) {
    }
    if (!p) {
        unreserve(s, use, NULL);
        return NULL;
    }
    uint64_t tables_version = s->tables_version;
    p->statements_stale |= p->tables_version != tables_version;
    p->tables_version = tables_version;
    p->use = use;
    p->heard = false;
    p->public.stop = stop;
    p->public.patience_ms = PG_PATIENCE_MS;
    p->public.tag = 0;
    p->read_only = false;
    return &p->public;
}

void pg_release(pg_connection *c) {
    if (!c)
        return;
    pipeline *p = pipeline_of(c);
    bool reusable = !pg_lost(c) && !pg_busy(c) && !pg_failure(c) &&
                    libpq.PQtransactionStatus(p->conn) == PQTRANS_IDLE;
    if (!unreserve(c->server, p->use, reusable ? p : NULL))
        pg_hang_up(p);
}
