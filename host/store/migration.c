#include "store/migration.h"

#include "base/buffer.h"
#include "base/clock.h"
#include "base/memory.h"
#include "base/position.h"
#include "store/query.h"

#include <ctype.h>
#include <inttypes.h>

const char migration_schema[] = "CREATE TABLE moonbean_migrations (name TEXT PRIMARY KEY,"
                                " text TEXT NOT NULL, applied_ms INTEGER NOT NULL);";

enum { IS_UNCHANGED, RECORD, GUARDED_OBJECTS, KEYS_ONTO_HOST, BROKEN_KEYS };

#define IS_HOSTS(name) name " LIKE 'moonbean\\_%' ESCAPE '\\'"

static const char *const statements[] = {
    [IS_UNCHANGED] = "SELECT text = ?2 FROM main.moonbean_migrations WHERE name = ?1",
    [RECORD] = "INSERT INTO main.moonbean_migrations VALUES (?, ?, ?)",
    [GUARDED_OBJECTS] = "SELECT (SELECT count(*) FROM temp.sqlite_schema) + count(*)"
                        " FROM main.sqlite_schema WHERE " IS_HOSTS("name"),
    [KEYS_ONTO_HOST] =
        "SELECT count(*) FROM main.sqlite_schema AS t,"
        " pragma_foreign_key_list(t.name) AS k"
        " WHERE t.type = 'table' AND t.sql LIKE '%moonbean%' AND " IS_HOSTS("k.\"table\""),
    [BROKEN_KEYS] = "SELECT count(*), \"table\", parent FROM pragma_foreign_key_check",
};

typedef struct {
    query_set *queries;
    ARRAY(migration) pending; // in name order
    buffer text;
} plan;

// What the authorizer cannot see, counted before and after.
typedef struct {
    int64_t guarded_objects, keys_onto_host, broken_keys;
    fault broken_example;
} audit;

// The text without what an editor may change in saving it: a BOM, CRs, and space at either end.
static bytes essence(plan *p, bytes text) {
    text = position_skip_bom(text);
    while (text.len && isspace((unsigned char)text.ptr[0]))
        text = bytes_after(text, 1);
    while (text.len && isspace((unsigned char)text.ptr[text.len - 1]))
        text.len--;
    p->text.len = 0;
    for (size_t i = 0; i < text.len; i++)
        if (text.ptr[i] != '\r' || text.ptr[i + 1] != '\n')
            buffer_put(&p->text, text.ptr[i]);
    return buffer_bytes(&p->text);
}

static int by_name(const void *left, const void *right) {
    bytes a = ((const migration *)left)->name, b = ((const migration *)right)->name;
    int order = memcmp(a.ptr, b.ptr, a.len < b.len ? a.len : b.len);
    return order ? order : (a.len > b.len) - (a.len < b.len);
}

static bool plan_open(plan *p, sqlite3 *db, const migration *list, size_t count, fault *f) {
    *p = (plan){.queries = query_open(db, statements, COUNT_OF(statements))};
    for (const migration *m = list; m < list + count; m++) {
        int64_t unchanged = -1;
        if (!query_integer(p->queries, IS_UNCHANGED,
                           Q_ARGS(Q_TEXT(m->name), Q_TEXT(essence(p, m->text))), &unchanged, f))
            return false;
        if (unchanged == 0)
            return fault_set(f, FAULT_INVALID,
                             "migration %.*s has changed since it was applied: restore its text "
                             "and add a new migration (all listeners share one set of names)",
                             BYTES_QUOTE(m->name));
        if (unchanged < 0)
            ARRAY_PUSH(p->pending, *m);
    }
    if (p->pending.count)
        qsort(p->pending.items, p->pending.count, sizeof(migration), by_name);
    return true;
}

static void plan_close(plan *p) {
    query_close(p->queries);
    free(p->pending.items);
    buffer_free(&p->text);
}

bool migration_pending(sqlite3 *db, const migration *list, size_t count, bool *pending, fault *f) {
    plan p;
    bool ok = plan_open(&p, db, list, count, f);
    *pending = p.pending.count > 0;
    plan_close(&p);
    return ok;
}

static bool note_broken_keys(sqlite3_stmt *row, void *user) {
    audit *a = user;
    a->broken_keys = sqlite3_column_int64(row, 0);
    bytes table = query_bytes(row, 1), parent = query_bytes(row, 2);
    return fault_set(&a->broken_example, FAULT_INVALID,
                     "it breaks a foreign key: a row of %.*s refers to no row of %.*s",
                     BYTES_QUOTE(table), BYTES_QUOTE(parent));
}

static bool take_audit(plan *p, audit *a, fault *f) {
    return query_integer(p->queries, GUARDED_OBJECTS, NULL, &a->guarded_objects, f) &&
           query_integer(p->queries, KEYS_ONTO_HOST, NULL, &a->keys_onto_host, f) &&
           query_each(p->queries, BROKEN_KEYS, NULL, note_broken_keys, a, f);
}

// Another program may have broken foreign keys earlier, so only new harm counts.
static bool check_audit(plan *p, sqlite3 *db, const audit *before, fault *f) {
    audit after = {0};
    if (!take_audit(p, &after, f)) {
        if ((sqlite3_errcode(db) & 0xff) == SQLITE_ERROR)
            f->code = FAULT_INVALID;
        return false;
    }
    if (after.guarded_objects != before->guarded_objects)
        return fault_set(f, FAULT_INVALID,
                         "it leaves behind a TEMP object, or a name that starts with moonbean_: "
                         "drop or rename it");
    if (after.keys_onto_host > before->keys_onto_host)
        return fault_set(f, FAULT_INVALID,
                         "a foreign key may not refer to the host's moonbean_ tables");
    if (after.broken_keys > before->broken_keys)
        *f = after.broken_example;
    return after.broken_keys <= before->broken_keys;
}

static bool explain(const sql_error *error, int64_t timeout_ms, fault *f) {
    switch (error->code & 0xff) {
    case SQLITE_INTERRUPT:
        return fault_set(f, FAULT_INVALID,
                         "it ran for more than %" PRId64 " ms: raise the listener's timeout if it "
                         "needs longer",
                         timeout_ms);
    case SQLITE_FULL:
        return fault_set(f, FAULT_NO_SPACE, "%s", error->text);
    case SQLITE_IOERR:
        return fault_set(f, FAULT_SYSTEM, "%s", error->text);
    default:
        return fault_set(f, FAULT_INVALID, "%s", error->text);
    }
}

static bool run_plan(plan *p, sqlite3 *db, sql *fence, int64_t timeout_ms, fault *f) {
    fault cause;
    // This fails on a key whose parent has no such column, which a migration may be about to mend.
    audit before = {0};
    take_audit(p, &before, &cause);
    int64_t deadline_ns = clock_monotonic_ns() + timeout_ms * NS_PER_MS;
    for (size_t i = 0; i < p->pending.count; i++) {
        const migration *m = &p->pending.items[i];
        bytes text = essence(p, m->text);
        sql_error error;
        if (!(sql_migrate(fence, text, deadline_ns, &error) ||
              explain(&error, timeout_ms, &cause)) ||
            !query_run(p->queries, RECORD,
                       Q_ARGS(Q_TEXT(m->name), Q_TEXT(text), Q_INT(clock_wall_ms())), &cause))
            return fault_set(f, cause.code, "migration %.*s: %s", BYTES_QUOTE(m->name), cause.text);
    }
    if (check_audit(p, db, &before, &cause))
        return true;
    size_t last = p->pending.count - 1;
    return fault_set(f, cause.code, "migration %.*s%s: %s",
                     BYTES_QUOTE(p->pending.items[last].name), last ? ", or one before it" : "",
                     cause.text);
}

bool migration_apply(store *s, const migration *list, size_t count, int64_t timeout_ms, fault *f) {
    sqlite3 *db = store_db(s);
    plan p;
    bool ok = plan_open(&p, db, list, count, f);
    if (ok && p.pending.count) {
        // With foreign keys on, rebuilding a table would delete the rows that cascade from it.
        // The pragma has no effect inside a transaction.
        ok = query_script(db, "PRAGMA foreign_keys = OFF", f) && store_begin(s, f) &&
             run_plan(&p, db, store_sql(s), timeout_ms, f) && store_commit(s, f);
        if (!ok)
            store_rollback(s);
        sqlite3_db_config(db, SQLITE_DBCONFIG_ENABLE_FKEY, 1, NULL);
    }
    plan_close(&p);
    return ok;
}

bool migration_rehearse(sqlite3 *db, const migration *list, size_t count, int64_t timeout_ms,
                        fault *f) {
    sql *fence = sql_attach(db);
    plan p;
    bool ok = plan_open(&p, db, list, count, f);
    if (ok && p.pending.count) {
        ok = query_script(db, "BEGIN", f) && run_plan(&p, db, fence, timeout_ms, f) &&
             query_script(db, "COMMIT", f);
        if (!ok)
            sqlite3_exec(db, "ROLLBACK", NULL, NULL, NULL);
    }
    plan_close(&p);
    sql_detach(fence);
    return ok;
}
