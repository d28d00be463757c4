#include "store/schema.h"

#include "base/memory.h"
#include "store/outbox_schema.h"
#include "store/query.h"

#include <inttypes.h>

#define FORMAT_VERSION 2
#define APPLICATION_ID 0x4D6F6F6E // "Moon"

// The tables of queue_tables.c, dedup.c, once.c and migration.c, which work on an open store.
static const char queue_tables_schema[] =
    "CREATE TABLE moonbean_queues (id INTEGER PRIMARY KEY, name TEXT, topic TEXT, selector TEXT,"
    " depth INTEGER, delayed INTEGER, retrying INTEGER, expired INTEGER, unwanted INTEGER,"
    " position INTEGER, damaged INTEGER DEFAULT 0);"
    "CREATE TABLE moonbean_segments (id INTEGER PRIMARY KEY, slots BLOB, messages BLOB);"
    "CREATE TABLE moonbean_charges (segment INTEGER, quota INTEGER, bytes INTEGER,"
    " PRIMARY KEY (segment, quota)) WITHOUT ROWID;"
    "CREATE TABLE moonbean_runs (queue INTEGER, key INTEGER, segment INTEGER, present INTEGER,"
    " oldest INTEGER, expires INTEGER, due INTEGER, checksum INTEGER, PRIMARY KEY (queue, key))"
    " WITHOUT ROWID;"
    "CREATE INDEX moonbean_runs_segment ON moonbean_runs (segment);"
    "CREATE INDEX moonbean_runs_due ON moonbean_runs (due) WHERE due > 0;"
    "CREATE INDEX moonbean_runs_expires ON moonbean_runs (expires) WHERE expires > 0 AND due = 0;"
    "CREATE TABLE moonbean_retries (queue INTEGER, place INTEGER, attempts INTEGER, due INTEGER,"
    " group_hash INTEGER, holder_hash INTEGER, error TEXT, PRIMARY KEY (queue, place))"
    " WITHOUT ROWID;"
    "CREATE INDEX moonbean_retries_due ON moonbean_retries (due);"
    "CREATE INDEX moonbean_retries_holding ON moonbean_retries (due)"
    " WHERE group_hash OR holder_hash;"
    "CREATE TABLE moonbean_values (key TEXT PRIMARY KEY, value BLOB) WITHOUT ROWID";

static const char dedup_schema[] =
    "CREATE TABLE moonbean_dedup_secret (secret BLOB NOT NULL);"
    "INSERT INTO moonbean_dedup_secret VALUES (randomblob(192));"
    "CREATE TABLE moonbean_dedup_log (key INTEGER PRIMARY KEY, started_ms INTEGER, entries BLOB);"
    "CREATE TABLE moonbean_dedup_buckets (key INTEGER PRIMARY KEY, entries BLOB);"
    "CREATE TABLE moonbean_dedup_filters (key INTEGER PRIMARY KEY, blocks BLOB);"
    "CREATE TABLE moonbean_dedup_sealed (key INTEGER PRIMARY KEY, started_ms INTEGER,"
    " newest_ms INTEGER, buckets INTEGER);";

static const char once_schema[] =
    "CREATE TABLE moonbean_once (listener TEXT NOT NULL, key BLOB NOT NULL, expires_ms INTEGER,"
    " PRIMARY KEY (listener, key)) WITHOUT ROWID;"
    "CREATE INDEX moonbean_once_expiry ON moonbean_once (expires_ms) WHERE expires_ms IS NOT NULL;";

const char schema_flow_tables[] =
    "CREATE TABLE moonbean_timers (id INTEGER PRIMARY KEY, key BLOB UNIQUE, checksum INTEGER,"
    " message BLOB);"
    "CREATE TABLE moonbean_steps (queue INTEGER, process INTEGER, serial INTEGER, burials INTEGER,"
    " name BLOB, expires_ms INTEGER, result BLOB, UNIQUE (queue, process, serial, burials, name));"
    "CREATE INDEX moonbean_steps_expiry ON moonbean_steps (expires_ms)"
    " WHERE expires_ms IS NOT NULL;";

const char schema_migrations_table[] = "CREATE TABLE moonbean_migrations (name TEXT PRIMARY KEY,"
                                       " text TEXT NOT NULL, applied_ms INTEGER NOT NULL);";

enum { APPLICATION, OBJECTS, HAS_TABLE, VERSION };

static const char *const statements[] = {
    [APPLICATION] = "PRAGMA application_id",
    [OBJECTS] = "SELECT count(*) FROM sqlite_schema",
    [HAS_TABLE] = "SELECT count(*) FROM sqlite_schema WHERE name = ?",
    [VERSION] = "SELECT version FROM moonbean_format",
};

static bool check(query_set *queries, bool *needs_creating, fault *f) {
    int64_t application = 0, objects = 0, has_outbox = 0, version = 0;
    if (!query_integer(queries, APPLICATION, NULL, &application, f) ||
        !query_integer(queries, OBJECTS, NULL, &objects, f) ||
        !query_integer(queries, HAS_TABLE, Q_ARGS(Q_TEXT(BYTES("moonbean_outbox"))), &has_outbox,
                       f))
        return false;
    *needs_creating = application == 0;
    if (application == 0)
        return objects == 0 || has_outbox ||
               fault_set(f, FAULT_INVALID,
                         "it is not a Moonbean database. To let Moonbean add its tables to it, "
                         "first run the output of `moonbean schema` on it");
    if (application != APPLICATION_ID)
        return fault_set(f, FAULT_INVALID,
                         "it is not a Moonbean database: its application id is %" PRId64,
                         application);
    if (!query_integer(queries, VERSION, NULL, &version, f))
        return false;
    return (version >= 1 && version <= FORMAT_VERSION) ||
           fault_set(f, FAULT_INVALID,
                     "its format is version %" PRId64
                     ", and this Moonbean reads up to version %d%s",
                     version, FORMAT_VERSION,
                     version > FORMAT_VERSION ? ": it needs a newer Moonbean" : "");
}

bool schema_check(sqlite3 *db, bool *needs_creating, fault *f) {
    query_set *queries = query_open(db, statements, COUNT_OF(statements));
    bool recognised = check(queries, needs_creating, f);
    query_close(queries);
    return recognised;
}

bool schema_create(sqlite3 *db, fault *f) {
    const char *const parts[] = {
        "BEGIN IMMEDIATE",
        ("PRAGMA application_id = " TEXT_OF(APPLICATION_ID)),
        "CREATE TABLE moonbean_format (version INTEGER NOT NULL)",
        ("INSERT INTO moonbean_format VALUES (" TEXT_OF(FORMAT_VERSION) ")"),
        queue_tables_schema,
        dedup_schema,
        once_schema,
        schema_flow_tables,
        schema_migrations_table,
        outbox_schema,
        "COMMIT",
    };
    for (size_t i = 0; i < COUNT_OF(parts); i++)
        if (!query_script(db, parts[i], f))
            return false;
    return true;
}
