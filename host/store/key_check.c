#define SQLITE_ENABLE_PREUPDATE_HOOK
#include "store/key_check.h"

#include "base/memory.h"
#include "store/query.h"

#include <sys/param.h>

enum { ID, IS_CHILD_KEY, CHILDREN_BY_KEY, GAINS_KEY, RANGE_CHECKS, NAME, TABLES, KEYS, BROKEN };

#define SAME(a, b) " " a " = " b " COLLATE NOCASE "
#define EVERY_KEY                                                                                  \
    " main.sqlite_schema AS t, pragma_foreign_key_list(t.name, 'main') AS k"                       \
    " WHERE t.type = 'table' AND t.sql LIKE '%references%' "
// The columns of table ?1 that change with column ?2.
#define CHANGED                                                                                    \
    " pragma_table_xinfo(?1, 'main') AS c"                                                         \
    " WHERE (" SAME("c.name", "?2") " OR c.hidden OR c.pk AND ?2 = 'ROWID') "

// clang-format off
static const char *const statements[] = {
    // A table keeps its row in the schema when it is renamed.
    [ID] = "SELECT rowid FROM main.sqlite_schema WHERE type = 'table' AND" SAME("name", "?"),
    [IS_CHILD_KEY] =
        "SELECT count(*) FROM pragma_foreign_key_list(?1, 'main') AS k," CHANGED
        "AND" SAME("c.name", "k.\"from\""),
    // With no column, all of them.
    [CHILDREN_BY_KEY] =
        "SELECT DISTINCT t.rowid FROM" EVERY_KEY "AND" SAME("k.\"table\"", "?1")
        "AND (?2 IS NULL OR EXISTS (SELECT 1 FROM" CHANGED
        " AND ifnull(" SAME("c.name", "k.\"to\"") ", c.pk)))",
    // Whether the last column, which may just have been added, is a key that comes with a value.
    [GAINS_KEY] =
        "SELECT count(*) FROM pragma_foreign_key_list(?1, 'main') AS k,"
        " (SELECT * FROM pragma_table_xinfo(?1, 'main') ORDER BY cid DESC LIMIT 1) AS c"
        " WHERE" SAME("c.name", "k.\"from\"") "AND (c.hidden OR upper(c.dflt_value) <> 'NULL')",
    // For each key, a query for an orphan in a range of rowids. The + leaves the affinity and the
    // collation to the parent.
    [RANGE_CHECKS] =
        "SELECT printf('SELECT 1 FROM main.\"%w\" AS c WHERE c._rowid_ BETWEEN ? AND ? AND %s"
        " AND NOT EXISTS (SELECT 1 FROM main.\"%w\" AS p WHERE %s)', ?1,"
        " group_concat(printf('c.\"%w\" NOT NULL', k.\"from\"), ' AND '), k.\"table\","
        " group_concat(printf('p.\"%w\" = +c.\"%w\"', ifnull(k.\"to\","
        "  (SELECT name FROM pragma_table_info(k.\"table\", 'main') WHERE pk = k.seq + 1)),"
        "  k.\"from\"), ' AND ')),"
        " EXISTS (SELECT 1 FROM pragma_table_xinfo(?1, 'main') WHERE" SAME("name", "'_rowid_'") ")"
        " FROM pragma_foreign_key_list(?1, 'main') AS k GROUP BY k.id",
    [NAME] = "SELECT name FROM main.sqlite_schema WHERE type = 'table' AND rowid = ?",
    [TABLES] = "SELECT name FROM main.sqlite_schema WHERE type = 'table'",
    [KEYS] = "SELECT t.name, k.\"table\" FROM" EVERY_KEY "ORDER BY t.rowid",
    [BROKEN] = "SELECT count(*), \"table\", parent FROM pragma_foreign_key_check(?, 'main')",
};
// clang-format on

typedef struct {
    int64_t first, last;
} rowids;

#define NO_ROWS ((rowids){INT64_MAX, INT64_MIN})
#define ALL_ROWS ((rowids){INT64_MIN, INT64_MAX})

// What one statement does to one table.
typedef struct {
    char *table;
    ARRAY(char *) columns; // that it sets
    rowids inserted, updated;
    bool loses_rows, altered;
} effect;

// Rows that may refer to nothing.
typedef struct {
    int64_t table_id;
    rowids rows;
} suspect;

struct key_check {
    sql_observer observer;
    sqlite3 *db;
    query_set *after, *before;
    ARRAY(effect) effects; // of the statement in use
    ARRAY(char *) touched; // the names of all the tables that have had any
    ARRAY(suspect) suspects;
    fault failure;
};

static void widen(rowids *range, rowids more) {
    *range = (rowids){MIN(range->first, more.first), MAX(range->last, more.last)};
}

static bool is_empty(rowids range) {
    return range.first > range.last;
}

static bool was_touched(const key_check *k, const char *table) {
    for (size_t i = 0; i < k->touched.count; i++)
        if (sqlite3_stricmp(k->touched.items[i], table) == 0)
            return true;
    return false;
}

static void touch(key_check *k, const char *table) {
    if (!was_touched(k, table))
        ARRAY_PUSH(k->touched, memory_text(bytes_of(table)));
}

static effect *effect_on(key_check *k, const char *table) {
    for (size_t i = 0; i < k->effects.count; i++)
        if (strcmp(k->effects.items[i].table, table) == 0)
            return &k->effects.items[i];
    touch(k, table);
    ARRAY_PUSH(
        k->effects,
        (effect){.table = memory_text(bytes_of(table)), .inserted = NO_ROWS, .updated = NO_ROWS});
    return &k->effects.items[k->effects.count - 1];
}

static void forget_effects(key_check *k) {
    for (size_t i = 0; i < k->effects.count; i++) {
        effect *e = &k->effects.items[i];
        for (size_t column = 0; column < e->columns.count; column++)
            free(e->columns.items[column]);
        free(e->columns.items);
        free(e->table);
    }
    k->effects.count = 0;
}

static bool is_users(const char *database, const char *table) {
    return database && strcmp(database, "main") == 0 && sqlite3_strnicmp(table, "sqlite_", 7) != 0;
}

static void note_action(void *user, int action, const char *first, const char *second,
                        const char *database) {
    key_check *k = user;
    if (action == SQLITE_ALTER_TABLE && is_users(first, second)) {
        effect_on(k, second)->altered = true;
    } else if (action == SQLITE_UPDATE && is_users(database, first)) {
        effect *e = effect_on(k, first);
        ARRAY_PUSH(e->columns, memory_text(bytes_of(second)));
    } else if ((action == SQLITE_DELETE || action == SQLITE_DROP_TABLE) &&
               is_users(database, first)) {
        effect_on(k, first)->loses_rows = true;
    }
}

// Unlike the authorizer, this sees the rows that REPLACE deletes.
static void note_row(void *user, sqlite3 *db, int action, const char *database, const char *table,
                     sqlite3_int64 old_rowid, sqlite3_int64 rowid) {
    (void)db;
    if (!is_users(database, table))
        return;
    effect *e = effect_on(user, table);
    e->loses_rows |= action == SQLITE_DELETE;
    if (action == SQLITE_UPDATE)
        widen(&e->updated, (rowids){rowid, rowid});
    // A row that moves may be one that is under suspicion.
    if (action == SQLITE_INSERT || (action == SQLITE_UPDATE && rowid != old_rowid))
        widen(&e->inserted, (rowids){rowid, rowid});
}

// With the hook in place any earlier, SQLite would empty a table row by row.
static void watch_rows(void *user) {
    sqlite3_preupdate_hook(((key_check *)user)->db, note_row, user);
}

static void add_suspect(key_check *k, int64_t table_id, rowids rows) {
    for (size_t i = 0; i < k->suspects.count; i++)
        if (k->suspects.items[i].table_id == table_id) {
            widen(&k->suspects.items[i].rows, rows);
            return;
        }
    ARRAY_PUSH(k->suspects, (suspect){table_id, rows});
}

static bool suspect_child(sqlite3_stmt *row, void *user) {
    add_suspect(user, sqlite3_column_int64(row, 0), ALL_ROWS);
    return true;
}

static bool find_suspects(key_check *k, const effect *e, fault *f) {
    query_argument table = Q_TEXT(bytes_of(e->table));
    rowids rows = e->inserted;
    for (size_t i = 0; i < e->columns.count && !is_empty(e->updated); i++) {
        const query_argument *column = Q_ARGS(table, Q_TEXT(bytes_of(e->columns.items[i])));
        int64_t is_key = 0;
        if (!query_integer(k->after, IS_CHILD_KEY, column, &is_key, f) ||
            !query_each(k->after, CHILDREN_BY_KEY, column, suspect_child, k, f))
            return false;
        if (is_key)
            widen(&rows, e->updated);
    }
    int64_t gains_key = 0, id = 0;
    if ((e->loses_rows &&
         !query_each(k->after, CHILDREN_BY_KEY, Q_ARGS(table, Q_NULL), suspect_child, k, f)) ||
        (e->altered && !query_integer(k->after, GAINS_KEY, &table, &gains_key, f)) ||
        !query_integer(k->after, ID, &table, &id, f))
        return false;
    if (id && (gains_key || !is_empty(rows)))
        add_suspect(k, id, gains_key ? ALL_ROWS : rows);
    return true;
}

// Now, while the names are those that the statement used.
static void weigh_effects(void *user) {
    key_check *k = user;
    sqlite3_preupdate_hook(k->db, NULL, NULL);
    for (size_t i = 0; i < k->effects.count && !k->failure.code; i++)
        find_suspects(k, &k->effects.items[i], &k->failure);
    forget_effects(k);
}

key_check *key_check_open(sqlite3 *db, sqlite3 *before) {
    key_check *k = NEW(key_check);
    k->observer = (sql_observer){k, note_action, watch_rows, weigh_effects};
    k->db = db;
    k->after = query_open(db, statements, COUNT_OF(statements));
    k->before = query_open(before, statements, COUNT_OF(statements));
    return k;
}

const sql_observer *key_check_observer(key_check *k) {
    return &k->observer;
}

void key_check_close(key_check *k) {
    forget_effects(k);
    for (size_t i = 0; i < k->touched.count; i++)
        free(k->touched.items[i]);
    free(k->touched.items);
    free(k->effects.items);
    free(k->suspects.items);
    query_close(k->after);
    query_close(k->before);
    free(k);
}

// A count of broken keys, on one side of the migrations.
typedef struct {
    key_check *check;
    query_set *queries;
    rowids rows;
    char *counted; // the table that was counted last
    int64_t broken;
    bool needs_whole_table;
    fault example, failure;
} tally;

static bool add_broken(sqlite3_stmt *row, void *user) {
    tally *t = user;
    bytes table = query_bytes(row, 1), parent = query_bytes(row, 2);
    t->broken += sqlite3_column_int64(row, 0);
    if (table.ptr)
        fault_set(&t->example, FAULT_INVALID,
                  "it breaks a foreign key: a row of %.*s refers to no row of %.*s",
                  BYTES_QUOTE(table), BYTES_QUOTE(parent));
    return true;
}

// The query cannot be prepared for a table that has no rowids, or whose parent is missing.
static bool try_range(sqlite3_stmt *row, void *user) {
    tally *t = user;
    sqlite3_stmt *orphans = NULL;
    t->needs_whole_table =
        sqlite3_column_int(row, 1) ||
        sqlite3_prepare_v2(t->check->db, (const char *)sqlite3_column_text(row, 0), -1, &orphans,
                           NULL) != SQLITE_OK ||
        sqlite3_bind_int64(orphans, 1, t->rows.first) != SQLITE_OK ||
        sqlite3_bind_int64(orphans, 2, t->rows.last) != SQLITE_OK ||
        sqlite3_step(orphans) != SQLITE_DONE;
    sqlite3_finalize(orphans);
    return !t->needs_whole_table;
}

static bool check_suspect(sqlite3_stmt *row, void *user) {
    tally *t = user;
    const query_argument *table = Q_ARGS(Q_TEXT(query_bytes(row, 0)));
    t->needs_whole_table = t->rows.first == ALL_ROWS.first && t->rows.last == ALL_ROWS.last;
    return (t->needs_whole_table ||
            query_each(t->queries, RANGE_CHECKS, table, try_range, t, &t->failure)) &&
           (!t->needs_whole_table ||
            query_each(t->queries, BROKEN, table, add_broken, t, &t->failure));
}

static bool touch_if_new(sqlite3_stmt *row, void *user) {
    tally *t = user;
    int64_t id = 0;
    bool read =
        query_integer(t->check->before, ID, Q_ARGS(Q_TEXT(query_bytes(row, 0))), &id, &t->failure);
    if (!id)
        touch(t->check, (const char *)sqlite3_column_text(row, 0));
    return read;
}

static bool count_if_touched(sqlite3_stmt *key, void *user) {
    tally *t = user;
    const char *table = (const char *)sqlite3_column_text(key, 0);
    const char *parent = (const char *)sqlite3_column_text(key, 1);
    if ((t->counted && strcmp(t->counted, table) == 0) ||
        (!was_touched(t->check, table) && !was_touched(t->check, parent)))
        return true;
    free(t->counted);
    t->counted = memory_text(bytes_of(table));
    fault why;
    if (query_each(t->queries, BROKEN, Q_ARGS(Q_TEXT(bytes_of(table))), add_broken, t, &why))
        return true;
    // A key whose parent had no such column, which the migrations have mended, counts for nothing.
    if (sqlite3_errcode(sqlite3_db_handle(key)) != SQLITE_ERROR)
        t->failure = why;
    return !t->failure.code;
}

static bool visit(tally *t, int statement, const query_argument *arguments,
                  bool (*row)(sqlite3_stmt *, void *), fault *f) {
    if (!query_each(t->queries, statement, arguments, row, t, f))
        return false;
    if (t->failure.code)
        *f = t->failure;
    return !t->failure.code;
}

// Another program may have broken foreign keys earlier, so only new harm counts.
static bool compare_with_before(key_check *k, const fault *example, fault *f) {
    tally after = {.check = k, .queries = k->after}, before = {.check = k, .queries = k->before};
    bool counted = visit(&after, TABLES, NULL, touch_if_new, f) &&
                   visit(&after, KEYS, NULL, count_if_touched, f) &&
                   visit(&before, KEYS, NULL, count_if_touched, f);
    free(after.counted);
    free(before.counted);
    if (counted && after.broken > before.broken)
        *f = *example;
    return counted && after.broken <= before.broken;
}

// Preparing the check of every table finds the keys whose parents have no such unique columns.
static bool keys_match_parents(sqlite3 *db, fault *f) {
    sqlite3_stmt *check = NULL;
    int result = sqlite3_prepare_v2(db, "PRAGMA main.foreign_key_check", -1, &check, NULL);
    if (result != SQLITE_OK)
        query_fault(db, f);
    if (result == SQLITE_ERROR)
        f->code = FAULT_INVALID;
    sqlite3_finalize(check);
    return result == SQLITE_OK;
}

bool key_check_pass(key_check *k, fault *f) {
    tally t = {.check = k, .queries = k->after, .failure = k->failure};
    if (k->failure.code)
        *f = k->failure;
    if (k->failure.code || !keys_match_parents(k->db, f))
        return false;
    for (size_t i = 0; i < k->suspects.count && !t.broken; i++) {
        t.rows = k->suspects.items[i].rows;
        if (!visit(&t, NAME, Q_ARGS(Q_INT(k->suspects.items[i].table_id)), check_suspect, f))
            return false;
    }
    return !t.broken || compare_with_before(k, &t.example, f);
}
