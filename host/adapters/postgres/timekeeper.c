#include "adapters/postgres/timekeeper.h"

#include "base/clock.h"
#include "base/memory.h"
#include "postgres/steps.h"
#include "postgres/timers.h"
#include "postgres/visit.h"

#include <sys/param.h>

// How late a timer can be that another host has set and not lived to fire.
#define LOOK_EVERY_MS 1000
// One that is due and was not fired is locked by a transaction, which will not last long.
#define LOCKED_PAUSE_MS 10
#define SWEEP_EVERY_MS 60000
// How long a fired timer can still be withdrawn, and its withdrawal is remembered.
#define FIRED_KEPT_MS (INT64_C(7) * 24 * 3600 * 1000)
// Counting reads whole indexes, so it gets a small share of the time.
#define REST_PER_COUNT 100

#define SWEEP_SQL "SELECT moonbean.sweep_flow($1::int8, $2::int8)"
#define COUNT_SQL                                                                                  \
    "SELECT (SELECT count(*) FROM moonbean.timers WHERE message IS NOT NULL),"                     \
    " (SELECT count(*) FROM moonbean.steps)"

struct timekeeper {
    adapter_link *link;
    pg_server *server;
    pg_timer_watch watch;
    int64_t sweep_ms, count_ms;
};

static void wake(void *link) {
    link_wake(link);
}

timekeeper *timekeeper_open(adapter_link *l, pg_server *s) {
    timekeeper *k = NEW(timekeeper);
    *k = (timekeeper){l, s, .watch = {s, wake, .user = l}};
    pg_timers_watch(&k->watch);
    return k;
}

void timekeeper_close(timekeeper *k) {
    pg_timers_unwatch(&k->watch);
    free(k);
}

static bool fire(timekeeper *k, fault *f) {
    pg_firing firing;
    // What is committed from now on brings it forward again.
    k->watch.due_ms = INT64_MAX;
    if (!pg_timers_fire(k->server, &k->link->stopping, &firing, f))
        return false;
    int64_t wait_ms = firing.next_in_ms > 0 ? MIN(firing.next_in_ms, LOOK_EVERY_MS)
                      : firing.fired        ? 0
                                            : LOCKED_PAUSE_MS;
    pg_timers_due_by(&k->watch, clock_steady_ms() + wait_ms);
    return true;
}

static bool sweep(timekeeper *k, fault *f) {
    pg_rows *rows = pg_visit(k->server, &k->link->stopping, SWEEP_SQL,
                             PG_VALUES(PG_INTEGER(FIRED_KEPT_MS), PG_INTEGER(PG_STEPS_KEPT_MS)), f);
    if (!rows)
        return false;
    k->sweep_ms = clock_steady_ms() + (pg_integer(rows, 0, 0) ? 0 : SWEEP_EVERY_MS);
    pg_rows_free(rows);
    return true;
}

static bool count(timekeeper *k, fault *f) {
    int64_t began_ms = clock_steady_ms();
    pg_rows *rows = pg_visit(k->server, &k->link->stopping, COUNT_SQL, PG_NO_VALUES, f);
    if (!rows)
        return false;
    k->watch.waiting = pg_integer(rows, 0, 0);
    k->watch.steps_kept = pg_integer(rows, 0, 1);
    pg_rows_free(rows);
    // A quick count is mostly the wait for the server.
    int64_t now_ms = clock_steady_ms(), counted = k->watch.waiting + k->watch.steps_kept;
    k->count_ms = now_ms + MAX(LOOK_EVERY_MS, MIN(REST_PER_COUNT * (now_ms - began_ms), counted));
    return true;
}

bool timekeeper_tend(timekeeper *k, int *timeout_ms, fault *f) {
    int64_t now_ms = clock_steady_ms();
    if ((k->watch.due_ms <= now_ms && !fire(k, f)) || (k->sweep_ms <= now_ms && !sweep(k, f)) ||
        (k->count_ms <= now_ms && !count(k, f)))
        return false;
    int64_t due_ms = k->watch.due_ms;
    int64_t wait_ms = MAX(MIN(due_ms, k->count_ms) - clock_steady_ms(), 0);
    *timeout_ms = (int)MIN(wait_ms, *timeout_ms);
    return true;
}
