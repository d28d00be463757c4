#include "store/step_table.h"

#include "base/clock.h"
#include "base/memory.h"
#include "store/query.h"

#define LENT_KEPT_MS (INT64_C(30) * 24 * 3600 * 1000)
// Cleaning outruns storing.
#define PUTS_PER_CLEANING 16
#define ROWS_PER_CLEANING 64

enum { RESULTS, ALL, NEXT_QUEUE, PUT, MOVE, DELETE, DELETE_QUEUE, CLEAN };

#define OWNED "queue = ? AND process = ? AND serial = ?"
#define OWNER(o) Q_INT((o).queue), Q_INT((o).message.process), Q_INT((o).message.serial)

// NOLINTBEGIN(bugprone-suspicious-missing-comma)
static const char *const statements[] = {
    [RESULTS] = "SELECT name, result FROM main.moonbean_steps WHERE " OWNED " AND burials = 0",
    [ALL] = "SELECT count(*) FROM main.moonbean_steps",
    [NEXT_QUEUE] = "SELECT min(queue) FROM main.moonbean_steps WHERE queue > ?",
    [PUT] = "INSERT OR IGNORE INTO main.moonbean_steps VALUES (?, ?, ?, 0, ?, ?, ?)",
    [MOVE] = "UPDATE OR IGNORE main.moonbean_steps SET queue = ?, process = ?, serial = ?,"
             " burials = burials + ?, expires_ms = NULL WHERE " OWNED,
    [DELETE] = "DELETE FROM main.moonbean_steps WHERE " OWNED,
    [DELETE_QUEUE] = "DELETE FROM main.moonbean_steps WHERE queue = ?",
    [CLEAN] = "DELETE FROM main.moonbean_steps WHERE rowid IN"
              " (SELECT rowid FROM main.moonbean_steps WHERE expires_ms <= ? LIMIT ?)",
};
// NOLINTEND(bugprone-suspicious-missing-comma)

struct step_table {
    sqlite3 *db;
    query_set *queries;
    store_tally *tally;
    unsigned lent_puts;
};

step_table *step_table_open(sqlite3 *db, store_tally *tally) {
    step_table *t = NEW(step_table);
    *t = (step_table){db, query_open(db, statements, COUNT_OF(statements)), .tally = tally};
    return t;
}

void step_table_close(step_table *t) {
    if (t)
        query_close(t->queries);
    free(t);
}

typedef struct {
    step_visitor *visit;
    void *user;
} visitor;

static bool visit_columns(sqlite3_stmt *columns, void *user) {
    const visitor *v = user;
    v->visit(query_bytes(columns, 0), query_bytes(columns, 1), v->user);
    return true;
}

bool step_table_each(step_table *t, step_owner owner, step_visitor *visit, void *user, fault *f) {
    return query_each(t->queries, RESULTS, Q_ARGS(OWNER(owner)), visit_columns,
                      &(visitor){visit, user}, f);
}

bool step_table_load(step_table *t, void (*visit)(int64_t queue, void *user), void *user,
                     fault *f) {
    int64_t count = 0;
    if (!query_integer(t->queries, ALL, NULL, &count, f))
        return false;
    t->tally->committed[TALLY_STEPS] = count;
    for (int64_t queue = 0, next = 0;; queue = next) {
        if (!query_integer(t->queries, NEXT_QUEUE, Q_ARGS(Q_INT(queue)), &next, f))
            return false;
        if (next == queue)
            return true;
        visit(next, user);
    }
}

static bool delete_rows(step_table *t, int statement, const query_argument *arguments, fault *f) {
    if (!query_run(t->queries, statement, arguments, f))
        return false;
    t->tally->open[TALLY_STEPS] -= sqlite3_changes64(t->db);
    return true;
}

bool step_table_put(step_table *t, step_owner owner, bytes name, bytes result, bool lent,
                    fault *f) {
    int64_t now_ms = clock_steady_ms();
    query_argument expiry = lent ? Q_INT(now_ms + LENT_KEPT_MS) : Q_NULL;
    if (!query_run(t->queries, PUT, Q_ARGS(OWNER(owner), Q_BLOB(name), expiry, Q_BLOB(result)), f))
        return false;
    t->tally->open[TALLY_STEPS] += sqlite3_changes64(t->db);
    t->tally->open[TALLY_STEPS_STORED]++;
    return !lent || t->lent_puts++ % PUTS_PER_CLEANING != 0 ||
           delete_rows(t, CLEAN, Q_ARGS(Q_INT(now_ms), Q_INT(ROWS_PER_CLEANING)), f);
}

bool step_table_move(step_table *t, step_owner from, step_owner to, bool buried, fault *f) {
    return query_run(t->queries, MOVE, Q_ARGS(OWNER(to), Q_INT(buried ? 1 : -1), OWNER(from)), f);
}

bool step_table_delete(step_table *t, step_owner owner, fault *f) {
    return delete_rows(t, DELETE, Q_ARGS(OWNER(owner)), f);
}

bool step_table_delete_queue(step_table *t, int64_t queue, fault *f) {
    return delete_rows(t, DELETE_QUEUE, Q_ARGS(Q_INT(queue)), f);
}
