#include "postgres/schema.h"

#include "base/lock.h"
#include "base/memory.h"
#include "postgres/schema_files.h"
#include "postgres/server.h"

// The lock's key is "moonbean" in ASCII.
static const char prologue[] =
    "BEGIN ISOLATION LEVEL READ COMMITTED;\n"
    "DO $start$ BEGIN\n"
    "  PERFORM pg_advisory_xact_lock(7885643992436924782);\n"
    "  IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = 'moonbean') THEN\n"
    "    CREATE SCHEMA moonbean;\n"
    "  END IF;\n"
    "END $start$;\n"
    "SET LOCAL client_min_messages = warning;\n"
    "CREATE TABLE IF NOT EXISTS moonbean.version AS SELECT 0 AS version;\n";

// A server whose schema was found to be ours.
typedef struct {
    const pg_server *server;
    uint64_t generation;
} sighting;

static ranked_lock lock = RANKED_LOCK(LOCK_LEAF);
static ARRAY(sighting) sightings; // under the lock

static int our_version(void) {
    int version = 0;
    for (const pg_schema_file *file = pg_schema_files; file->sql; file++)
        version = file->version > version ? file->version : version;
    return version;
}

void pg_schema_script(buffer *out) {
    buffer_append(out, bytes_of(prologue));
    for (int version = 1; version <= our_version(); version++) {
        buffer_printf(out,
                      "\nDO $version$ BEGIN\n"
                      "IF (SELECT version FROM moonbean.version) = %d THEN\n\n",
                      version - 1);
        for (const pg_schema_file *file = pg_schema_files; file->sql; file++)
            if (file->version == version)
                buffer_printf(out, "%s\n", file->sql);
        buffer_printf(out, "UPDATE moonbean.version SET version = %d;\nEND IF;\nEND $version$;\n",
                      version);
    }
    buffer_append(out, BYTES("COMMIT;\n"));
}

static bool ask_integer(pg_connection *c, const char *sql, int64_t *answer, pg_error *e) {
    pg_rows *rows = pg_query(c, sql, PG_NO_VALUES, e);
    *answer = rows ? pg_integer(rows, 0, 0) : 0;
    pg_rows_free(rows);
    return rows != NULL;
}

// 0 if there is no schema.
static bool read_version(pg_connection *c, int64_t *version, pg_error *e) {
    return ask_integer(c, "SELECT to_regclass('moonbean.version') IS NOT NULL", version, e) &&
           (!*version || ask_integer(c, "SELECT max(version) FROM moonbean.version", version, e));
}

static bool run_script(pg_connection *c, pg_error *e) {
    buffer script = {0};
    pg_schema_script(&script);
    buffer_put(&script, '\0');
    bool ran = pg_script(c, script.ptr, e);
    buffer_free(&script);
    if (!ran)
        pg_rollback(c);
    return ran;
}

static bool explain(pg_connection *c, const char *doing, const char *advice, pg_error *e) {
    pg_error cause = *e;
    bool denied = cause.kind == PG_DENIED;
    return pg_error_set(e, denied ? PG_DENIED : PG_LOST,
                        "connection %s: cannot %s the schema moonbean: %s%s",
                        pg_server_name(c->server), doing, cause.text, denied ? advice : "");
}

static bool bring_up_to_date(pg_connection *c, pg_error *e) {
    int64_t version;
    if (!read_version(c, &version, e))
        return explain(c, "read", "; the account needs the grants for a host", e);
    if (version < our_version() && !(run_script(c, e) && read_version(c, &version, e)))
        return explain(c, version ? "upgrade" : "create",
                       "; have its owner run what `moonbean schema --postgres` prints", e);
    return version == our_version() ||
           pg_error_set(e, PG_DENIED,
                        "connection %s: the schema moonbean is at version %d, and this moonbean "
                        "knows version %d: run a newer moonbean",
                        pg_server_name(c->server), (int)version, our_version());
}

// The lock is held.
static sighting *sighting_of(const pg_server *server) {
    for (size_t i = 0; i < sightings.count; i++)
        if (sightings.items[i].server == server)
            return &sightings.items[i];
    ARRAY_PUSH(sightings, (sighting){.server = server});
    return &sightings.items[sightings.count - 1];
}

bool pg_schema_ensure(pg_connection *c, pg_error *e) {
    lock_take(&lock);
    bool known = sighting_of(c->server)->generation == c->generation;
    lock_drop(&lock);
    if (known)
        return true;
    if (!bring_up_to_date(c, e))
        return false;
    lock_take(&lock);
    sighting_of(c->server)->generation = c->generation;
    lock_drop(&lock);
    return true;
}
