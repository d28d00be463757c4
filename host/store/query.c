#include "store/query.h"

#include "base/lock.h"
#include "base/memory.h"

struct query_set {
    sqlite3 *db;
    const char *const *texts;
    size_t count;
    bool under_locks;
    sqlite3_stmt *statements[];
};

query_set *query_open(sqlite3 *db, const char *const *texts, size_t count) {
    query_set *set = memory_zeroed(sizeof *set + count * sizeof(sqlite3_stmt *));
    set->db = db;
    set->texts = texts;
    set->count = count;
    return set;
}

void query_allow_under_locks(query_set *set) {
    set->under_locks = true;
}

void query_close(query_set *set) {
    for (size_t i = 0; set && i < set->count; i++)
        sqlite3_finalize(set->statements[i]);
    free(set);
}

bool query_fault(sqlite3 *db, fault *f) {
    int code = sqlite3_errcode(db) & 0xFF;
    if (code == SQLITE_FULL)
        return fault_set(f, FAULT_NO_SPACE, "the database's disk is full");
    if (code == SQLITE_CORRUPT)
        return fault_set(f, FAULT_DAMAGED, "the database file is damaged");
    if (code == SQLITE_IOERR && sqlite3_system_errno(db))
        return fault_set(f, FAULT_SYSTEM, "%s: %s", sqlite3_errmsg(db),
                         strerror(sqlite3_system_errno(db)));
    return fault_set(f, code == SQLITE_BUSY ? FAULT_UNAVAILABLE : FAULT_SYSTEM, "%s",
                     sqlite3_errmsg(db));
}

static int bind(sqlite3_stmt *statement, int position, const query_argument *argument) {
    bytes text = argument->text;
    switch (argument->type) {
    case SQLITE_INTEGER:
        return sqlite3_bind_int64(statement, position, argument->integer);
    case SQLITE_TEXT:
        return sqlite3_bind_text64(statement, position, text.ptr, text.len, SQLITE_STATIC,
                                   SQLITE_UTF8);
    case SQLITE_BLOB:
        return sqlite3_bind_blob64(statement, position, text.ptr, text.len, SQLITE_STATIC);
    default:
        return sqlite3_bind_null(statement, position);
    }
}

bool query_each(query_set *set, int index, const query_argument *arguments,
                bool (*row)(sqlite3_stmt *, void *user), void *user, fault *f) {
    if (!set->under_locks)
        lock_assert_none_from(LOCK_BROKER);
    sqlite3_stmt **prepared = &set->statements[index];
    if (!*prepared && sqlite3_prepare_v3(set->db, set->texts[index], -1, SQLITE_PREPARE_PERSISTENT,
                                         prepared, NULL) != SQLITE_OK)
        return query_fault(set->db, f);
    int result = SQLITE_OK;
    int count = arguments ? sqlite3_bind_parameter_count(*prepared) : 0;
    for (int i = 0; i < count && result == SQLITE_OK; i++)
        result = bind(*prepared, i + 1, &arguments[i]);
    if (result == SQLITE_OK) {
        do
            result = sqlite3_step(*prepared);
        while (result == SQLITE_ROW && (!row || row(*prepared, user)));
    }
    bool succeeded = result == SQLITE_DONE || result == SQLITE_ROW || query_fault(set->db, f);
    sqlite3_reset(*prepared);
    return succeeded;
}

bool query_run(query_set *set, int index, const query_argument *arguments, fault *f) {
    return query_each(set, index, arguments, NULL, NULL, f);
}

static bool read_integer(sqlite3_stmt *row, void *out) {
    if (sqlite3_column_type(row, 0) != SQLITE_NULL)
        *(int64_t *)out = sqlite3_column_int64(row, 0);
    return false;
}

bool query_integer(query_set *set, int index, const query_argument *arguments, int64_t *out,
                   fault *f) {
    return query_each(set, index, arguments, read_integer, out, f);
}

bytes query_bytes(sqlite3_stmt *row, int column) {
    if (sqlite3_column_type(row, column) == SQLITE_NULL)
        return NO_BYTES;
    const char *content = sqlite3_column_blob(row, column);
    return content ? (bytes){content, (size_t)sqlite3_column_bytes(row, column)} : BYTES("");
}

bool query_script(sqlite3 *db, const char *text, fault *f) {
    return sqlite3_exec(db, text, NULL, NULL, NULL) == SQLITE_OK || query_fault(db, f);
}
