#include "store/migration.h"

#include "base/buffer.h"
#include "base/clock.h"
#include "base/memory.h"
#include "base/position.h"
#include "store/key_check.h"
#include "store/query.h"

#include <ctype.h>
#include <inttypes.h>

enum { IS_UNCHANGED, RECORD, GUARDED_OBJECTS, KEYS_ONTO_HOST };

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
};

typedef struct {
    query_set *queries;
    ARRAY(migration) pending; // in name order
    buffer text;
} rollout;

// What the authorizer cannot see, counted before and after.
typedef struct {
    int64_t guarded_objects, keys_onto_host;
} audit;

// The text without what an editor may change in saving it: a BOM, CRs, and space at either end.
static bytes essence(rollout *r, bytes text) {
    text = position_skip_bom(text);
    while (text.len && isspace((unsigned char)text.ptr[0]))
        text = bytes_after(text, 1);
    while (text.len && isspace((unsigned char)text.ptr[text.len - 1]))
        text.len--;
    r->text.len = 0;
    for (size_t i = 0; i < text.len; i++)
        if (text.ptr[i] != '\r' || text.ptr[i + 1] != '\n')
            buffer_put(&r->text, text.ptr[i]);
    return buffer_bytes(&r->text);
}

static int by_name(const void *left, const void *right) {
    bytes a = ((const migration *)left)->name, b = ((const migration *)right)->name;
    int order = memcmp(a.ptr, b.ptr, a.len < b.len ? a.len : b.len);
    return order ? order : (a.len > b.len) - (a.len < b.len);
}

static bool rollout_open(rollout *r, sqlite3 *db, const migration *list, size_t count, fault *f) {
    *r = (rollout){.queries = query_open(db, statements, COUNT_OF(statements))};
    for (const migration *m = list; m < list + count; m++) {
        int64_t unchanged = -1;
        if (!query_integer(r->queries, IS_UNCHANGED,
                           Q_ARGS(Q_TEXT(m->name), Q_TEXT(essence(r, m->text))), &unchanged, f))
            return false;
        if (unchanged == 0)
            return fault_set(f, FAULT_INVALID,
                             "migration %.*s has changed since it was applied: restore its text "
                             "and add a new migration (all listeners share one set of names)",
                             BYTES_QUOTE(m->name));
        if (unchanged < 0)
            ARRAY_PUSH(r->pending, *m);
    }
    if (r->pending.count)
        qsort(r->pending.items, r->pending.count, sizeof(migration), by_name);
    return true;
}

static void rollout_close(rollout *r) {
    query_close(r->queries);
    free(r->pending.items);
    buffer_free(&r->text);
}

bool migration_pending(sqlite3 *db, const migration *list, size_t count, bool *pending, fault *f) {
    rollout r;
    bool ok = rollout_open(&r, db, list, count, f);
    *pending = r.pending.count > 0;
    rollout_close(&r);
    return ok;
}

static bool take_audit(rollout *r, audit *a, fault *f) {
    return query_integer(r->queries, GUARDED_OBJECTS, NULL, &a->guarded_objects, f) &&
           query_integer(r->queries, KEYS_ONTO_HOST, NULL, &a->keys_onto_host, f);
}

static bool check_audit(rollout *r, const audit *before, fault *f) {
    audit after = {0};
    if (!take_audit(r, &after, f))
        return false;
    if (after.guarded_objects != before->guarded_objects)
        return fault_set(f, FAULT_INVALID,
                         "it leaves behind a TEMP object, or a name that starts with moonbean_: "
                         "drop or rename it");
    return after.keys_onto_host <= before->keys_onto_host ||
           fault_set(f, FAULT_INVALID,
                     "a foreign key may not refer to the host's moonbean_ tables");
}

static bool explain_overrun(const char *what, int64_t timeout_ms, fault *f) {
    return fault_set(f, FAULT_INVALID,
                     "%s ran for more than %" PRId64 " ms: raise the listener's timeout if it "
                     "needs longer",
                     what, timeout_ms);
}

static bool explain(const sql_error *error, int64_t timeout_ms, fault *f) {
    switch (error->code & 0xff) {
    case SQLITE_INTERRUPT:
        return explain_overrun("it", timeout_ms, f);
    case SQLITE_FULL:
        return fault_set(f, FAULT_NO_SPACE, "%s", error->text);
    case SQLITE_IOERR:
        return fault_set(f, FAULT_SYSTEM, "%s", error->text);
    default:
        return fault_set(f, FAULT_INVALID, "%s", error->text);
    }
}

static bool run_each(rollout *r, sql *fence, key_check *keys, int64_t timeout_ms, fault *f) {
    fault cause;
    for (size_t i = 0; i < r->pending.count; i++) {
        const migration *m = &r->pending.items[i];
        bytes text = essence(r, m->text);
        sql_error error;
        if (!(sql_migrate(fence, text, key_check_observer(keys), &error) ||
              explain(&error, timeout_ms, &cause)) ||
            !query_run(r->queries, RECORD,
                       Q_ARGS(Q_TEXT(m->name), Q_TEXT(text), Q_INT(clock_wall_ms())), &cause))
            return fault_set(f, cause.code, "migration %.*s: %s", BYTES_QUOTE(m->name), cause.text);
    }
    return true;
}

static bool blame_all(const rollout *r, const fault *cause, fault *f) {
    size_t last = r->pending.count - 1;
    return fault_set(f, cause->code, "migration %.*s%s: %s",
                     BYTES_QUOTE(r->pending.items[last].name), last ? ", or one before it" : "",
                     cause->text);
}

// `found` is another connection, which goes on seeing the database as it was. This closes it.
static bool roll_out(rollout *r, sqlite3 *db, sql *fence, sqlite3 *found, int64_t timeout_ms,
                     fault *f) {
    if (!found)
        return false;
    int64_t deadline_ns = clock_monotonic_ns() + timeout_ms * NS_PER_MS;
    sql *found_fence = sql_attach(found);
    key_check *keys = key_check_open(db, found);
    audit before = {0};
    bool ok = take_audit(r, &before, f);
    sql_set_deadline(fence, deadline_ns);
    sql_set_deadline(found_fence, deadline_ns);
    ok = ok && run_each(r, fence, keys, timeout_ms, f);
    fault cause;
    if (ok && !(check_audit(r, &before, &cause) && key_check_pass(keys, &cause))) {
        if (cause.code != FAULT_INVALID && clock_monotonic_ns() > deadline_ns)
            explain_overrun("with the check of the foreign keys that it may break, it", timeout_ms,
                            &cause);
        ok = blame_all(r, &cause, f);
    }
    sql_set_deadline(fence, 0);
    key_check_close(keys);
    sql_detach(found_fence);
    sqlite3_close(found);
    return ok;
}

static sqlite3 *copy_in_memory(sqlite3 *db, fault *f) {
    sqlite3 *copy = NULL;
    sqlite3_backup *backup = sqlite3_open(":memory:", &copy) == SQLITE_OK
                                 ? sqlite3_backup_init(copy, "main", db, "main")
                                 : NULL;
    bool copied = backup && sqlite3_backup_step(backup, -1) == SQLITE_DONE;
    if (sqlite3_backup_finish(backup) == SQLITE_OK && copied)
        return copy;
    query_fault(copy, f);
    sqlite3_close(copy);
    return NULL;
}

bool migration_apply(store *s, const migration *list, size_t count, int64_t timeout_ms, fault *f) {
    sqlite3 *db = store_db(s);
    rollout r;
    bool ok = rollout_open(&r, db, list, count, f);
    if (ok && r.pending.count) {
        // With foreign keys on, rebuilding a table would delete the rows that cascade from it.
        // The pragma has no effect inside a transaction.
        ok = query_script(db, "PRAGMA foreign_keys = OFF", f) && store_begin(s, f) &&
             roll_out(&r, db, store_sql(s), store_connect(s, f), timeout_ms, f) &&
             store_commit(s, f);
        if (!ok)
            store_rollback(s);
        sqlite3_db_config(db, SQLITE_DBCONFIG_ENABLE_FKEY, 1, NULL);
    }
    rollout_close(&r);
    return ok;
}

bool migration_rehearse(sqlite3 *db, const migration *list, size_t count, int64_t timeout_ms,
                        fault *f) {
    sql *fence = sql_attach(db);
    rollout r;
    bool ok = rollout_open(&r, db, list, count, f);
    if (ok && r.pending.count) {
        ok = query_script(db, "BEGIN", f) &&
             roll_out(&r, db, fence, copy_in_memory(db, f), timeout_ms, f) &&
             query_script(db, "COMMIT", f);
        if (!ok)
            sqlite3_exec(db, "ROLLBACK", NULL, NULL, NULL);
    }
    rollout_close(&r);
    sql_detach(fence);
    return ok;
}
