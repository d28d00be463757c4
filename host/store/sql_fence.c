#include "store/sql_fence.h"

#include "store/outbox_schema.h"

#include <sqlite3.h>
#include <stdbool.h>
#include <string.h>

#define HOST_PREFIX "moonbean_"
// The authorizer's way to say no.
#define REFUSE(why, ...) (sql_error_set(why, SQLITE_AUTH, __VA_ARGS__), SQLITE_DENY)

// These only read, whatever their argument.
static const char *const inspecting_pragmas[] = {
    "foreign_key_check", "foreign_key_list", "index_info",  "index_list",
    "index_xinfo",       "integrity_check",  "quick_check", "table_info",
    "table_list",        "table_xinfo",      NULL};

// These only read when they are given no value.
static const char *const reporting_pragmas[] = {
    "application_id",  "auto_vacuum",    "busy_timeout",  "cache_size",   "collation_list",
    "compile_options", "data_version",   "database_list", "encoding",     "foreign_keys",
    "freelist_count",  "function_list",  "journal_mode",  "module_list",  "page_count",
    "page_size",       "schema_version", "synchronous",   "user_version", NULL};

// The usual recipe for rebuilding a table sets these, and migration.c has seen to them already.
static const char *const needless_pragmas[] = {"defer_foreign_keys", "foreign_keys", NULL};

static const char *const unsafe_functions[] = {"fts3_tokenizer", "load_extension", NULL};

static bool listed(const char *name, const char *const *names) {
    while (*names && sqlite3_stricmp(name, *names) != 0)
        names++;
    return *names != NULL;
}

static bool hosts_own(const char *name) {
    return name && sqlite3_strnicmp(name, HOST_PREFIX, sizeof HOST_PREFIX - 1) == 0;
}

static int judge_rows(int action, const char *table, sql_error *why) {
    if (!hosts_own(table))
        return SQLITE_OK;
    if (sqlite3_stricmp(table, OUTBOX_TABLE) != 0)
        return REFUSE(why,
                      "%s belongs to the host: listeners may not use its tables, except to "
                      "INSERT INTO " OUTBOX_TABLE,
                      table);
    if (action == SQLITE_INSERT || action == SQLITE_READ)
        return SQLITE_OK;
    return REFUSE(why, "rows of " OUTBOX_TABLE " may not be updated or deleted: the host removes "
                       "each one as it sends it");
}

static int judge_pragma(fence_mode mode, const char *name, const char *value, sql_error *why) {
    if (listed(name, inspecting_pragmas) || (!value && listed(name, reporting_pragmas)))
        return SQLITE_OK;
    if (mode == FENCE_MIGRATION && sqlite3_stricmp(name, "user_version") == 0)
        return SQLITE_OK;
    if (mode == FENCE_MIGRATION && listed(name, needless_pragmas))
        return SQLITE_IGNORE;
    return REFUSE(why,
                  "PRAGMA %s is not allowed: every listener shares the host's connection, so "
                  "only pragmas that read, such as table_info, may be used",
                  name);
}

static int judge_transaction(fence_mode mode, sql_error *why) {
    if (mode == FENCE_MIGRATION)
        return REFUSE(why, "BEGIN, COMMIT, ROLLBACK and SAVEPOINT are not allowed: a migration "
                           "already runs in a transaction, so leave them out");
    return REFUSE(why, "BEGIN, COMMIT, ROLLBACK and SAVEPOINT are not allowed: the host commits "
                       "when the handler returns. To roll back, raise an error or call "
                       "ctx:setRollbackOnly(); for transactions of your own, set "
                       "transactionManagement = \"BEAN\" and use ctx:transaction(fn)");
}

static int judge_schema(fence_mode mode, int action, const char *first, const char *second,
                        sql_error *why) {
    if (mode != FENCE_MIGRATION)
        return REFUSE(why, "CREATE, ALTER, DROP, ANALYZE and REINDEX are not allowed here: put "
                           "schema changes in the listener's migrations");
    const char *name = hosts_own(second) ? second : first;
    if (!hosts_own(name))
        return SQLITE_OK;
    // A bare ANALYZE or REINDEX covers every table, and passes over the host's.
    if (action == SQLITE_ANALYZE || action == SQLITE_REINDEX)
        return SQLITE_IGNORE;
    return REFUSE(why,
                  "%s is not yours to create or change: names that start with " HOST_PREFIX
                  " belong to the host",
                  name);
}

int sql_fence_judge(fence_mode mode, int action, const char *first, const char *second,
                    sql_error *why) {
    if (mode == FENCE_OPEN)
        return SQLITE_OK;
    switch (action) {
    case SQLITE_SELECT:
    case SQLITE_RECURSIVE:
        return SQLITE_OK;
    case SQLITE_READ:
    case SQLITE_INSERT:
    case SQLITE_UPDATE:
    case SQLITE_DELETE:
        return judge_rows(action, first, why);
    case SQLITE_FUNCTION:
        return listed(second, unsafe_functions) ? REFUSE(why, "%s() is not allowed", second)
                                                : SQLITE_OK;
    case SQLITE_PRAGMA:
        return judge_pragma(mode, first, second, why);
    case SQLITE_TRANSACTION:
    case SQLITE_SAVEPOINT:
        return judge_transaction(mode, why);
    case SQLITE_ATTACH:
    case SQLITE_DETACH:
        return REFUSE(why, "ATTACH and DETACH are not allowed: another file could not commit "
                           "together with the message, so keep the tables in this database");
    default:
        return judge_schema(mode, action, first, second, why);
    }
}
