// Meeting damage spoils a connection's transaction, and a damaged table cannot even be dropped. So
// a second connection reads the old table, while the writer forgets it and fills a new one.
#include "store/rebuild.h"

#include "base/log.h"
#include "base/memory.h"
#include "store/query.h"

#include <inttypes.h>

#define LONGEST_STEP (INT64_C(1) << 61)

enum { TABLES, PROBLEMS, DEFINITIONS, FORGET };

static const char *const statements[] = {
    [TABLES] = "SELECT name FROM sqlite_schema WHERE type = 'table' AND name GLOB 'moonbean_*'",
    [PROBLEMS] = "SELECT count(*) FROM pragma_integrity_check(?) WHERE integrity_check <> 'ok'",
    [DEFINITIONS] = ("SELECT sql FROM sqlite_schema WHERE tbl_name = ?1 AND sql IS NOT NULL"
                     " AND (type = 'table') = ?2"),
    [FORGET] = "DELETE FROM sqlite_schema WHERE tbl_name = ?",
};

typedef struct {
    sqlite3 *reader, *writer;
    query_set *reads, *writes;
    fault *fault;
    bool failed;
    // Of the table being copied.
    const char *table;
    sqlite3_stmt *insert;
    int64_t saved, seen, highest_key;
} rebuild;

static bool fail(rebuild *r, sqlite3 *db) {
    r->failed = true;
    return query_fault(db, r->fault);
}

// Copies the rows that `clauses` picks, and frees it. Returns false if damage cut that short.
static bool copy_until_damage(rebuild *r, char *clauses) {
    char *text = sqlite3_mprintf("SELECT * FROM \"%w\" NOT INDEXED %z", r->table, clauses);
    sqlite3_stmt *row = NULL;
    int result = sqlite3_prepare_v2(r->reader, text, -1, &row, NULL);
    sqlite3_free(text);
    while (row && !r->failed && (result = sqlite3_step(row)) == SQLITE_ROW) {
        for (int i = 0; i < sqlite3_column_count(row); i++)
            sqlite3_bind_value(r->insert, i + 1, sqlite3_column_value(row, i));
        if (sqlite3_step(r->insert) != SQLITE_DONE)
            fail(r, r->writer);
        sqlite3_reset(r->insert);
        r->saved += sqlite3_changes(r->writer);
        r->seen++;
        if (sqlite3_column_int64(row, 0) > r->highest_key)
            r->highest_key = sqlite3_column_int64(row, 0);
    }
    if (!r->failed && result != SQLITE_DONE && (result & 0xFF) != SQLITE_CORRUPT)
        fail(r, r->reader);
    sqlite3_finalize(row);
    return r->failed || result == SQLITE_DONE;
}

// Leaps ever further until it lands past the damage, then reads back to it and on to the next.
static void copy_around_damage(rebuild *r, const char *key, const char *descending) {
    bool ended = false;
    for (int64_t step = 1; !ended && step < LONGEST_STEP && r->highest_key < LONGEST_STEP;) {
        long long from = r->highest_key + step;
        int64_t seen = r->seen;
        ended = copy_until_damage(r, sqlite3_mprintf("WHERE \"%w\" >= %lld", key, from));
        step = ended || r->seen > seen ? 1 : step * 2;
        if (step == 1)
            copy_until_damage(r, sqlite3_mprintf("WHERE \"%w\" < %lld %s", key, from, descending));
    }
}

// Each of the host's tables is in the order of its first column or two.
static bool copy_rows(rebuild *r) {
    sqlite3_stmt *columns = NULL;
    char *text = sqlite3_mprintf("SELECT * FROM \"%w\"", r->table);
    sqlite3_prepare_v2(r->reader, text, -1, &columns, NULL);
    sqlite3_free(text);
    if (!columns)
        return fail(r, r->reader);
    int count = sqlite3_column_count(columns);
    text = sqlite3_mprintf("INSERT OR IGNORE INTO \"%w\" VALUES (?", r->table);
    for (int i = 1; i < count; i++)
        text = sqlite3_mprintf("%z, ?", text);
    text = sqlite3_mprintf("%z)", text);
    const char *descending = count > 1 ? "ORDER BY 1 DESC, 2 DESC" : "ORDER BY 1 DESC";
    r->saved = r->highest_key = 0;
    if (sqlite3_prepare_v2(r->writer, text, -1, &r->insert, NULL) != SQLITE_OK)
        fail(r, r->writer);
    else if (!copy_until_damage(r, NULL) &&
             sqlite3_stricmp(sqlite3_column_decltype(columns, 0), "INTEGER") == 0)
        copy_around_damage(r, sqlite3_column_name(columns, 0), descending);
    else
        copy_until_damage(r, sqlite3_mprintf("%s", descending));
    sqlite3_free(text);
    sqlite3_finalize(r->insert);
    sqlite3_finalize(columns);
    return !r->failed;
}

static bool define(sqlite3_stmt *row, void *user) {
    rebuild *r = user;
    r->failed = !query_script(r->writer, (const char *)sqlite3_column_text(row, 0), r->fault);
    return !r->failed;
}

// The table itself, or else its indexes and triggers.
static bool create(rebuild *r, bool table) {
    return query_each(r->reads, DEFINITIONS, Q_ARGS(Q_TEXT(bytes_of(r->table)), Q_INT(table)),
                      define, r, r->fault) &&
           !r->failed;
}

static bool forget(rebuild *r) {
    int defensive = 0;
    sqlite3_db_config(r->writer, SQLITE_DBCONFIG_DEFENSIVE, -1, &defensive);
    sqlite3_db_config(r->writer, SQLITE_DBCONFIG_DEFENSIVE, 0, NULL);
    bool forgotten = query_script(r->writer, "PRAGMA writable_schema = ON", r->fault) &&
                     query_run(r->writes, FORGET, Q_ARGS(Q_TEXT(bytes_of(r->table))), r->fault);
    forgotten &= query_script(r->writer, "PRAGMA writable_schema = RESET", r->fault);
    sqlite3_db_config(r->writer, SQLITE_DBCONFIG_DEFENSIVE, defensive, NULL);
    return forgotten;
}

static bool rebuild_if_damaged(rebuild *r, store *s) {
    int64_t problems = 1;
    if (!query_integer(r->reads, PROBLEMS, Q_ARGS(Q_TEXT(bytes_of(r->table))), &problems,
                       r->fault) &&
        r->fault->code != FAULT_DAMAGED)
        return false;
    if (!problems)
        return true;
    if (!store_begin(s, r->fault) || !forget(r) || !create(r, true) || !copy_rows(r) ||
        !create(r, false))
        return false;
    log_error("the table %s was damaged, and is rebuilt from the %" PRId64
              " rows that could be read",
              r->table, r->saved);
    return true;
}

typedef ARRAY(char *) name_list;

static bool collect(sqlite3_stmt *row, void *user) {
    ARRAY_PUSH(*(name_list *)user, memory_text(query_bytes(row, 0)));
    return true;
}

bool rebuild_damaged_tables(store *s, bool *rebuilt, fault *f) {
    rebuild r = {store_connect(s, f), store_db(s), .fault = f};
    if (!r.reader)
        return false;
    r.reads = query_open(r.reader, statements, COUNT_OF(statements));
    r.writes = query_open(r.writer, statements, COUNT_OF(statements));
    name_list tables = {0};
    bool sound = query_each(r.reads, TABLES, NULL, collect, &tables, f);
    for (size_t i = 0; i < tables.count; i++) {
        r.table = tables.items[i];
        sound = sound && rebuild_if_damaged(&r, s);
        free(tables.items[i]);
    }
    free(tables.items);
    query_close(r.reads);
    query_close(r.writes);
    sqlite3_close(r.reader);
    *rebuilt = store_in_transaction(s);
    sound = sound && (!*rebuilt || store_commit(s, f));
    if (!sound)
        store_rollback(s);
    return sound;
}
