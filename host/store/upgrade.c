// Format 1 had a shorter message header, and neither slot tables nor checksums. The first commit
// makes the version 2, so that no older host opens the file, and renames the old table of segments.
// The upgrade is under way for as long as that table exists.
#include "store/upgrade.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "message/draft.h"
#include "store/query.h"
#include "store/queue_tables.h"
#include "store/schema.h"

#include <inttypes.h>

#define BATCH_BYTES ((size_t)4 << 20)
#define REPORT_EVERY_NS (2000 * NS_PER_MS)
#define SLOTS 64
#define EMPTY_SLOT BYTES("\0\0\0\0\0\0\0\0")

typedef struct {
    uint32_t size, fields_len, body_len;
    uint16_t fields_present;
    uint8_t priority, persistent;
    message_id id;
    int64_t timestamp_ms, expiration_ms, delivery_time_ms, skew_ms;
} header_1;

// The hosts of format 1 wrote LL or ULL after an id beyond 2^53, which has 16 digits or more. A
// once key that holds one gains a twin without, which is the key that the same script makes now.
#define DIGITS_4 "[0-9][0-9][0-9][0-9]"
#define TWIN_ONCE_KEYS                                                                             \
    "WITH RECURSIVE twin (listener, key, expires_ms, digit) AS ("                                  \
    " SELECT listener, CAST(key AS TEXT), expires_ms, 0 FROM moonbean_once"                        \
    "  WHERE replace(key, 'ULL', 'LL') GLOB '*" DIGITS_4 DIGITS_4 DIGITS_4 DIGITS_4 "LL*'"         \
    " UNION ALL SELECT listener,"                                                                  \
    "  replace(replace(key, digit || 'ULL', digit), digit || 'LL', digit),"                        \
    "  expires_ms, digit + 1 FROM twin WHERE digit < 10)"                                          \
    "INSERT OR IGNORE INTO moonbean_once"                                                          \
    " SELECT listener, CAST(key AS BLOB), expires_ms FROM twin WHERE digit = 10;"

// With the legacy rule, a rename leaves alone the user's views and triggers, broken ones included.
static const char first_commit[] =
    "PRAGMA legacy_alter_table = ON;"
    "ALTER TABLE moonbean_segments RENAME TO moonbean_segments_1;"
    "PRAGMA legacy_alter_table = OFF;"
    "CREATE TABLE moonbean_segments (id INTEGER PRIMARY KEY, slots BLOB, messages BLOB);"
    "CREATE TABLE moonbean_charges (segment INTEGER, quota INTEGER, bytes INTEGER,"
    " PRIMARY KEY (segment, quota)) WITHOUT ROWID;"
    "ALTER TABLE moonbean_queues ADD COLUMN damaged INTEGER DEFAULT 0;"
    "ALTER TABLE moonbean_runs ADD COLUMN checksum INTEGER;" TWIN_ONCE_KEYS
    "UPDATE moonbean_format SET version = 2";

enum { VERSION, UNDER_WAY, LEFT, OLD_SEGMENTS, PUT_SEGMENT, SUM_CLAIMS, DELETE_OLD };

static const char *const statements[] = {
    [VERSION] = "SELECT version FROM main.moonbean_format",
    [UNDER_WAY] = "SELECT count(*) FROM main.sqlite_schema WHERE name = 'moonbean_segments_1'",
    [LEFT] = "SELECT count(*) FROM main.moonbean_segments_1",
    [OLD_SEGMENTS] = "SELECT id, messages FROM main.moonbean_segments_1 ORDER BY id",
    [PUT_SEGMENT] = "INSERT OR FAIL INTO main.moonbean_segments VALUES (?, ?, ?)",
    [SUM_CLAIMS] = ("UPDATE OR FAIL main.moonbean_runs INDEXED BY moonbean_runs_segment"
                    " SET checksum = " CLAIM_CHECKSUM " WHERE segment > ? AND segment <= ?"),
    [DELETE_OLD] = "DELETE FROM main.moonbean_segments_1 WHERE id <= ?",
};

typedef struct {
    store *store;
    query_set *queries;
    fault *fault;
    draft draft;
    buffer slots, messages;
    int64_t last_id, done;
    size_t batch_bytes;
    bool failed;
} upgrade;

// Appends the message that `*rest` starts with, in the new layout, unless it is malformed.
static bool convert_message(upgrade *u, bytes *rest) {
    header_1 old;
    if (rest->len < sizeof old)
        return false;
    memcpy(&old, rest->ptr, sizeof old);
    size_t content_len = (size_t)old.fields_len + old.body_len;
    if (old.size > rest->len || old.size != ((sizeof old + content_len + 7) & ~(size_t)7))
        return false;
    draft_begin(&u->draft);
    if (old.fields_present >> FIELD_ORIGIN & 1)
        draft_letter_id(&u->draft);
    bytes added = buffer_bytes(&u->draft.fields);
    size_t size = (sizeof(message) + added.len + content_len + 7) & ~(size_t)7;
    message *m = memset(buffer_extend(&u->messages, size), 0, size);
    *m = (message){.size = (uint32_t)size,
                   .fields_len = old.fields_len + (uint32_t)added.len,
                   .body_len = old.body_len,
                   .fields_present = old.fields_present | u->draft.fields_present,
                   .id = old.id,
                   .timestamp_ms = old.timestamp_ms,
                   .expiration_ms = old.expiration_ms,
                   .delivery_time_ms = old.delivery_time_ms,
                   .skew_ms = old.skew_ms,
                   .priority = old.priority,
                   .persistent = old.persistent};
    memcpy(mempcpy(m->data, added.ptr, added.len), rest->ptr + sizeof old, content_len);
    if (!message_valid(m, size)) {
        u->messages.len -= size;
        return false;
    }
    *rest = bytes_after(*rest, old.size);
    return true;
}

// Nothing says where the message after a malformed one starts. The rest of the blob stays in that
// slot, and all of those slots are set aside as damaged when they are read.
static void convert_blob(upgrade *u, bytes rest) {
    u->slots.len = u->messages.len = 0;
    for (unsigned slot = 0; slot < SLOTS && rest.len; slot++) {
        size_t offset = u->messages.len;
        if (bytes_start_with(rest, EMPTY_SLOT)) {
            rest = bytes_after(rest, EMPTY_SLOT.len);
        } else if (convert_message(u, &rest)) {
            slot_table_add(&u->slots, u->last_id, slot, offset,
                           bytes_after(buffer_bytes(&u->messages), offset));
        } else {
            buffer_append(&u->messages, rest);
            slot_table_add(&u->slots, u->last_id, slot, offset, BYTES(""));
            return;
        }
    }
}

static bool convert_segment(sqlite3_stmt *row, void *user) {
    upgrade *u = user;
    u->last_id = sqlite3_column_int64(row, 0);
    convert_blob(u, query_bytes(row, 1));
    u->failed = !query_run(u->queries, PUT_SEGMENT,
                           Q_ARGS(Q_INT(u->last_id), Q_BLOB(buffer_bytes(&u->slots)),
                                  Q_BLOB(buffer_bytes(&u->messages))),
                           u->fault);
    u->done++;
    u->batch_bytes += u->messages.len;
    return !u->failed && u->batch_bytes < BATCH_BYTES;
}

static bool convert_batch(upgrade *u) {
    fault *f = u->fault;
    int64_t after_id = u->last_id;
    u->batch_bytes = 0;
    return store_begin(u->store, f) &&
           query_each(u->queries, OLD_SEGMENTS, NULL, convert_segment, u, f) && !u->failed &&
           query_run(u->queries, SUM_CLAIMS, Q_ARGS(Q_INT(after_id), Q_INT(u->last_id)), f) &&
           query_run(u->queries, DELETE_OLD, Q_ARGS(Q_INT(u->last_id)), f) &&
           store_commit(u->store, f);
}

static bool commit_script(upgrade *u, const char *script) {
    return store_begin(u->store, u->fault) && query_script(store_db(u->store), script, u->fault) &&
           store_commit(u->store, u->fault);
}

static bool make_first_commit(upgrade *u) {
    return store_begin(u->store, u->fault) &&
           query_script(store_db(u->store), schema_flow_tables, u->fault) &&
           commit_script(u, first_commit);
}

// A claim whose segment is missing is vouched for too, so that its messages are set aside and
// counted.
static bool convert_all(upgrade *u) {
    int64_t total = 0, reported_ns = clock_monotonic_ns();
    if (!query_integer(u->queries, LEFT, NULL, &total, u->fault))
        return false;
    log_info("upgrading the database to format 2: %" PRId64 " segments to go", total);
    do {
        if (!convert_batch(u))
            return false;
        if (clock_monotonic_ns() - reported_ns >= REPORT_EVERY_NS && total) {
            reported_ns = clock_monotonic_ns();
            log_info("upgrading the database to format 2: %" PRId64 "%%", u->done * 100 / total);
        }
    } while (u->batch_bytes >= BATCH_BYTES);
    if (!commit_script(u, "UPDATE moonbean_runs SET checksum = " CLAIM_CHECKSUM
                          " WHERE checksum IS NULL; DROP TABLE moonbean_segments_1"))
        return false;
    log_info("the database is upgraded to format 2");
    return true;
}

bool upgrade_run(store *s, fault *f) {
    fault cause;
    upgrade u = {s, query_open(store_db(s), statements, COUNT_OF(statements)), .fault = &cause};
    int64_t version = 0, under_way = 0;
    bool current = queue_tables_add_functions(store_db(s), &cause) &&
                   query_integer(u.queries, VERSION, NULL, &version, &cause) &&
                   (version != 1 || make_first_commit(&u)) &&
                   query_integer(u.queries, UNDER_WAY, NULL, &under_way, &cause) &&
                   (!under_way || convert_all(&u));
    if (!current) {
        store_rollback(s);
        fault_set(f, cause.code, "cannot upgrade the database %s: %s", store_path(s), cause.text);
    }
    query_close(u.queries);
    draft_free(&u.draft);
    buffer_free(&u.slots);
    buffer_free(&u.messages);
    return current;
}
