#include "postgres/lookout.h"

#include "base/clock.h"
#include "base/lock.h"
#include "base/memory.h"
#include "base/thread.h"
#include "postgres/visit.h"

#include <utlist.h>

#define LOOK_SQL "SELECT * FROM moonbean.look($1::int8[], $2::text)"
#define INTERVAL_NS (6 * NS_PER_MS)
#define TROUBLE_NS (100 * NS_PER_MS)
// However slow a look is, the thread rests this many times as long, up to TROUBLE_NS.
#define REST_FACTOR 2

enum { PULSE, HOLDER, WAIT };

// It runs while its server has a watch with a holder.
typedef struct lookout {
    pg_server *server;
    size_t holders; // under the lock
    pthread_t thread;
    atomic_bool stopping;
    uint64_t looks;
    char *pulse;
    buffer asked;
    struct lookout *next;
} lookout;

// It protects the two lists, and the watches' private members.
static ranked_lock lock = RANKED_LOCK(LOCK_LEAF);
static pg_watch *watches;
static lookout *lookouts;

static void stir(pg_watch *w) {
    w->due_ns = 0;
    if (!atomic_exchange(&w->stirred, true))
        w->wake(w->user);
}

// Lists the holders that wait, and says whether the last look asked about all of them.
static size_t list_waiting(lookout *k, bool *all_known) {
    size_t count = 0;
    *all_known = true;
    pg_array_start(&k->asked, PG_INT8);
    k->looks++;
    int64_t now_ns = clock_monotonic_ns();
    lock_take(&lock);
    for (pg_watch *w = watches; w; w = w->next) {
        if (w->server != k->server || !w->holder)
            continue;
        if (w->due_ns && w->due_ns <= now_ns)
            stir(w);
        if (w->stirred)
            continue;
        *all_known &= w->looked && w->looked == k->looks - 1;
        w->looked = k->looks;
        pg_array_add_integer(&k->asked, w->holder);
        count++;
    }
    lock_drop(&lock);
    return count;
}

static void pass_on(lookout *k, const pg_rows *rows) {
    int64_t now_ns = clock_monotonic_ns();
    lock_take(&lock);
    for (int row = 1; row < pg_row_count(rows); row++) {
        int64_t wait_ms = pg_integer(rows, row, WAIT);
        pg_watch *w = NULL;
        if (pg_bytes(rows, row, WAIT).ptr)
            LL_SEARCH_SCALAR(watches, w, holder, pg_integer(rows, row, HOLDER));
        if (!w || w->server != k->server)
            continue;
        if (wait_ms <= 0)
            stir(w);
        else if (wait_ms < INT32_MAX)
            w->due_ns = now_ns + wait_ms * NS_PER_MS;
    }
    lock_drop(&lock);
}

// A failure is left to the links, which meet it when they next renew their leases.
static bool look(lookout *k) {
    bool all_known;
    if (!list_waiting(k, &all_known))
        return true;
    pg_rows *rows =
        pg_visit(k->server, &k->stopping, LOOK_SQL,
                 PG_VALUES(PG_BYTES(buffer_bytes(&k->asked)), PG_TEXT(all_known ? k->pulse : NULL)),
                 &(fault){0});
    free(k->pulse);
    k->pulse = rows ? memory_text(pg_bytes(rows, 0, PULSE)) : NULL;
    if (rows)
        pass_on(k, rows);
    pg_rows_free(rows);
    return k->pulse != NULL;
}

static void *keep_watch(void *user) {
    lookout *k = user;
    while (!k->stopping) {
        int64_t start_ns = clock_monotonic_ns();
        int64_t rest_ns = look(k) ? REST_FACTOR * (clock_monotonic_ns() - start_ns) : TROUBLE_NS;
        clock_sleep_ns(rest_ns < INTERVAL_NS  ? INTERVAL_NS
                       : rest_ns < TROUBLE_NS ? rest_ns
                                              : TROUBLE_NS);
    }
    return NULL;
}

// The lock is held.
static bool join_lookout(pg_server *server, fault *f) {
    lookout *k;
    LL_SEARCH_SCALAR(lookouts, k, server, server);
    if (!k) {
        k = NEW(lookout);
        k->server = server;
        if (!thread_start(THREAD_ADAPTER, keep_watch, k, &k->thread, f)) {
            free(k);
            return false;
        }
        LL_PREPEND(lookouts, k);
    }
    k->holders++;
    return true;
}

bool pg_lookout_add(pg_watch *w, fault *f) {
    lock_take(&lock);
    bool added = !w->holder || join_lookout(w->server, f);
    if (added)
        LL_PREPEND(watches, w);
    lock_drop(&lock);
    return added;
}

void pg_lookout_remove(pg_watch *w) {
    lookout *k = NULL;
    lock_take(&lock);
    LL_DELETE(watches, w);
    if (w->holder)
        LL_SEARCH_SCALAR(lookouts, k, server, w->server);
    bool last = k && --k->holders == 0;
    if (last)
        LL_DELETE(lookouts, k);
    lock_drop(&lock);
    if (!last)
        return;
    k->stopping = true;
    pthread_join(k->thread, NULL);
    free(k->pulse);
    buffer_free(&k->asked);
    free(k);
}

void pg_lookout_expect(const pg_server *s, bytes queue) {
    lock_take(&lock);
    for (pg_watch *w = watches; w; w = w->next)
        w->expecting |= w->server == s && bytes_equal(queue, bytes_of(w->queue));
    lock_drop(&lock);
}

void pg_lookout_ring(const pg_server *s) {
    lock_take(&lock);
    for (pg_watch *w = watches; w; w = w->next)
        if (w->server == s && w->expecting)
            stir(w);
    lock_drop(&lock);
}
