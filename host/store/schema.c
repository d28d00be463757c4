#include "store/schema.h"

#include "base/memory.h"
#include "store/dedup.h"
#include "store/migration.h"
#include "store/once.h"
#include "store/outbox_table.h"
#include "store/query.h"
#include "store/queue_tables.h"

#include <inttypes.h>

#define FORMAT_VERSION 2
#define APPLICATION_ID 0x4D6F6F6E // "Moon"
#define QUOTE(text) #text
#define TEXT_OF(macro) QUOTE(macro)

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
        migration_schema,
        outbox_schema,
        "COMMIT",
    };
    for (size_t i = 0; i < COUNT_OF(parts); i++)
        if (!query_script(db, parts[i], f))
            return false;
    return true;
}
