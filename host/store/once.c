#include "store/once.h"

#include "base/clock.h"
#include "base/memory.h"

// Cleaning outruns claiming, so the table stops growing once keys expire.
#define CLAIMS_PER_CLEANING 16
#define ROWS_PER_CLEANING 64
#define ROWS_PER_DROP 10000

enum { CLAIM, FORGET, CLEAN, DROP };

static const char *const statements[] = {
    [CLAIM] = "INSERT INTO main.moonbean_once VALUES (?1, ?2, ?3)"
              " ON CONFLICT DO UPDATE SET expires_ms = ?3 WHERE expires_ms <= ?4",
    [FORGET] = "DELETE FROM main.moonbean_once WHERE listener = ? AND key = ?",
    [CLEAN] = "DELETE FROM main.moonbean_once WHERE (listener, key) IN"
              " (SELECT listener, key FROM main.moonbean_once WHERE expires_ms <= ? LIMIT ?)",
    [DROP] = "DELETE FROM main.moonbean_once WHERE listener = ?1 AND key IN"
             " (SELECT key FROM main.moonbean_once WHERE listener = ?1 LIMIT ?2)",
};

struct once {
    sqlite3 *db;
    query_set *queries;
    unsigned claims;
};

once *once_open(sqlite3 *db) {
    once *o = NEW(once);
    o->db = db;
    o->queries = query_open(o->db, statements, COUNT_OF(statements));
    return o;
}

void once_close(once *o) {
    if (o)
        query_close(o->queries);
    free(o);
}

bool once_claim(once *o, bytes listener, bytes key, int64_t keep_ms, bool *first, fault *f) {
    int64_t now_ms = clock_steady_ms();
    query_argument expiry = keep_ms == ONCE_FOR_EVER ? Q_NULL : Q_INT(now_ms + keep_ms);
    if (!query_run(o->queries, CLAIM, Q_ARGS(Q_TEXT(listener), Q_BLOB(key), expiry, Q_INT(now_ms)),
                   f))
        return false;
    *first = sqlite3_changes(o->db) > 0;
    return o->claims++ % CLAIMS_PER_CLEANING != 0 ||
           query_run(o->queries, CLEAN, Q_ARGS(Q_INT(now_ms), Q_INT(ROWS_PER_CLEANING)), f);
}

bool once_forget(once *o, bytes listener, bytes key, fault *f) {
    return query_run(o->queries, FORGET, Q_ARGS(Q_TEXT(listener), Q_BLOB(key)), f);
}

bool once_drop_some(once *o, bytes listener, int64_t *dropped, fault *f) {
    bool ran = query_run(o->queries, DROP, Q_ARGS(Q_TEXT(listener), Q_INT(ROWS_PER_DROP)), f);
    *dropped = ran ? sqlite3_changes(o->db) : 0;
    return ran;
}
