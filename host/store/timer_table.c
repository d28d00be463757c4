#include "store/timer_table.h"

#include "base/memory.h"
#include "store/query.h"

#include <sys/param.h>
#include <xxhash.h>

#define SLOTS 64
#define TURNS (INT64_C(1) << TIMER_TURN_BITS)
// In the 23rd century, with room for later milliseconds to take what this one cannot.
#define LATEST_MS ((INT64_MAX >> TIMER_TURN_BITS) - TURNS)

enum { ALL, FIRED, FIND, LAST_ID, PENDING, HAS_KEY, ADD, REPLACE, FIRE, WITHDRAW, DELETE };

// NOLINTBEGIN(bugprone-suspicious-missing-comma)
static const char *const statements[] = {
    [ALL] = "SELECT count(*) FROM main.moonbean_timers",
    [FIRED] = "SELECT count(*) FROM main.moonbean_timers WHERE id < 0",
    [FIND] = "SELECT id FROM main.moonbean_timers WHERE key = ?",
    [LAST_ID] = "SELECT max(id) FROM main.moonbean_timers WHERE id BETWEEN ? AND ?",
    [PENDING] = "SELECT id, message, checksum FROM main.moonbean_timers WHERE id > 0 ORDER BY id",
    [HAS_KEY] = "SELECT key NOT NULL FROM main.moonbean_timers WHERE id = ?",
    [ADD] = "INSERT OR FAIL INTO main.moonbean_timers (id, message, checksum, key)"
            " VALUES (?, ?, ?, ?)",
    [REPLACE] = "UPDATE OR FAIL main.moonbean_timers SET id = ?, message = ?, checksum = ?"
                " WHERE id = ?",
    [FIRE] = "UPDATE OR REPLACE main.moonbean_timers SET id = ?, message = NULL, checksum = NULL"
             " WHERE id = ?",
    [WITHDRAW] = "UPDATE OR FAIL main.moonbean_timers SET key = NULL WHERE id = ?",
    [DELETE] = "DELETE FROM main.moonbean_timers WHERE id BETWEEN ? AND ?",
};
// NOLINTEND(bugprone-suspicious-missing-comma)

struct timer_table {
    query_set *queries;
    store_tally *tally;
    int64_t last_id; // the latest that was given out, which no id of its millisecond is above
    bool any_fired;  // there may be such rows
};

timer_table *timer_table_open(sqlite3 *db, store_tally *tally) {
    timer_table *t = NEW(timer_table);
    t->queries = query_open(db, statements, COUNT_OF(statements));
    t->tally = tally;
    return t;
}

void timer_table_close(timer_table *t) {
    if (t)
        query_close(t->queries);
    free(t);
}

bool timer_table_load(timer_table *t, fault *f) {
    int64_t all = 0, fired = 0;
    bool read = query_integer(t->queries, ALL, NULL, &all, f) &&
                query_integer(t->queries, FIRED, NULL, &fired, f);
    t->tally->committed[TALLY_TIMERS] = all - fired;
    t->any_fired = fired > 0;
    return read;
}

static int64_t id_of(timer_spot spot) {
    return -(spot.segment * SLOTS + spot.slot);
}

static int32_t checksum(int64_t id, bytes record) {
    return (int32_t)XXH3_64bits_withSeed(record.ptr, record.len, (uint64_t)id);
}

static bool delete_row(timer_table *t, int64_t id, fault *f) {
    return query_run(t->queries, DELETE, Q_ARGS(Q_INT(id), Q_INT(id)), f);
}

// Leaves it in `last_id`.
static bool draw_id(timer_table *t, int64_t due_ms, fault *f) {
    for (int64_t first = MIN(due_ms, LATEST_MS) * TURNS;; first += TURNS) {
        int64_t last = first + TURNS - 1, taken = first - 1;
        if (t->last_id >= first && t->last_id <= last)
            taken = t->last_id;
        else if (!query_integer(t->queries, LAST_ID, Q_ARGS(Q_INT(first), Q_INT(last)), &taken, f))
            return false;
        if (taken < last) {
            t->last_id = taken + 1;
            return true;
        }
    }
}

bool timer_table_set(timer_table *t, bytes key, const message *m, int64_t due_ms, timer_spot *fired,
                     fault *f) {
    int64_t earlier = 0;
    *fired = (timer_spot){0};
    if (!query_integer(t->queries, FIND, Q_ARGS(Q_BLOB(key)), &earlier, f))
        return false;
    bool pending = earlier > 0;
    t->tally->open[TALLY_TIMERS] += (m != NULL) - pending;
    t->tally->open[TALLY_TIMERS_WITHDRAWN] += earlier != 0;
    if (earlier < 0) {
        *fired = (timer_spot){-earlier / SLOTS, (unsigned)(-earlier % SLOTS)};
        if (!query_run(t->queries, WITHDRAW, Q_ARGS(Q_INT(earlier)), f))
            return false;
    }
    if (!m)
        return !pending || delete_row(t, earlier, f);
    bytes record = {(const char *)m, m->size};
    return draw_id(t, due_ms, f) &&
           query_run(t->queries, pending ? REPLACE : ADD,
                     Q_ARGS(Q_INT(t->last_id), Q_BLOB(record), Q_INT(checksum(t->last_id, record)),
                            pending ? Q_INT(earlier) : Q_BLOB(key)),
                     f);
}

typedef struct {
    bool (*visit)(const timer_row *row, void *user);
    void *user;
} visitor;

static bool visit_columns(sqlite3_stmt *columns, void *user) {
    const visitor *v = user;
    int64_t id = sqlite3_column_int64(columns, 0);
    bytes record = query_bytes(columns, 1);
    bool damaged = sqlite3_column_int64(columns, 2) != checksum(id, record);
    return v->visit(&(timer_row){id, id / TURNS, record, damaged}, v->user);
}

bool timer_table_each(timer_table *t, bool (*visit)(const timer_row *row, void *user), void *user,
                      fault *f) {
    return query_each(t->queries, PENDING, NULL, visit_columns, &(visitor){visit, user}, f);
}

bool timer_table_fire(timer_table *t, int64_t id, timer_spot spot, fault *f) {
    t->any_fired = true;
    t->tally->open[TALLY_TIMERS]--;
    t->tally->open[TALLY_TIMERS_FIRED]++;
    return spot.segment ? query_run(t->queries, FIRE, Q_ARGS(Q_INT(id_of(spot)), Q_INT(id)), f)
                        : delete_row(t, id, f);
}

bool timer_table_is_withdrawn(timer_table *t, timer_spot spot, bool *withdrawn, fault *f) {
    int64_t has_key = 1;
    bool read = query_integer(t->queries, HAS_KEY, Q_ARGS(Q_INT(id_of(spot))), &has_key, f);
    *withdrawn = !has_key;
    return read;
}

bool timer_table_claim(timer_table *t, timer_spot spot, bool *withdrawn, fault *f) {
    return timer_table_is_withdrawn(t, spot, withdrawn, f) &&
           (*withdrawn || delete_row(t, id_of(spot), f));
}

bool timer_table_forget_segment(timer_table *t, int64_t segment, fault *f) {
    int64_t first = id_of((timer_spot){segment, SLOTS - 1});
    return !t->any_fired ||
           query_run(t->queries, DELETE, Q_ARGS(Q_INT(first), Q_INT(first + SLOTS - 1)), f);
}
