#include "postgres/inbox.h"

#include "base/hash_table.h"
#include "base/memory.h"

// The horizon is the time before which keys may go. It follows the start of the window, but after a
// silence it catches up only at twice the speed of the clock.
#define MOVE_HORIZON_SQL                                                                           \
    "INSERT INTO moonbean.inbox_horizons AS h VALUES ($1, now() - $2 * interval '1 ms', now())"    \
    " ON CONFLICT (listener) DO UPDATE SET moved_at = now(), horizon = least(excluded.horizon,"    \
    " nullif(h.horizon, '-infinity') + 2 * least(now() - h.moved_at,"                              \
    " greatest($2 * interval '1 ms' / 8, '2 s')))"
#define PRUNE_SQL                                                                                  \
    "DELETE FROM moonbean.inbox WHERE ctid = ANY (ARRAY(SELECT ctid FROM moonbean.inbox"           \
    " WHERE listener = $1 AND at < (SELECT horizon FROM moonbean.inbox_horizons"                   \
    " WHERE listener = $1) ORDER BY at LIMIT $2))"
// OFFSET keeps it a probe of the index for each key, however small the table was when it was
// planned.
#define LOOK_SQL                                                                                   \
    "SELECT n - 1, rejection FROM unnest($1::bytea[]) WITH ORDINALITY AS wanted (key, n),"         \
    " LATERAL (SELECT rejection FROM moonbean.inbox WHERE key = wanted.key OFFSET 0) AS found"
#define TOUCH_SQL                                                                                  \
    "INSERT INTO moonbean.inbox_horizons VALUES ($1, '-infinity', now())"                          \
    " ON CONFLICT (listener) DO UPDATE SET listener = $1"
#define RECORD_SQL "INSERT INTO moonbean.inbox (key, listener) SELECT unnest($1::bytea[]), $2::int8"
#define RECORD_REJECTIONS_SQL                                                                      \
    "INSERT INTO moonbean.inbox (key, listener, rejection)"                                        \
    " SELECT unnest($1::bytea[]), $2::int8, unnest($3::bytea[])"

int64_t pg_inbox_listener(bytes identity) {
    return (int64_t)XXH3_64bits(identity.ptr, identity.len);
}

inbox_key pg_inbox_key(int64_t listener, const message *m) {
    bytes identity = message_has(m, FIELD_IDENTITY) ? message_field(m, FIELD_IDENTITY)
                                                    : (bytes){(const char *)&m->id, sizeof m->id};
    return pg_inbox_key_of(listener, identity);
}

inbox_key pg_inbox_key_of(int64_t listener, bytes identity) {
    inbox_key key;
    XXH128_canonicalFromHash((XXH128_canonical_t *)key.digest,
                             XXH3_128bits_withSeed(identity.ptr, identity.len, (uint64_t)listener));
    return key;
}

static buffer array_of(const inbox_key *keys, size_t count) {
    buffer array = {0};
    pg_array_start(&array, PG_BYTEA);
    for (size_t i = 0; i < count; i++)
        pg_array_add(&array, (bytes){(const char *)keys[i].digest, sizeof keys[i].digest});
    return array;
}

// A commit shows before the standby has it if its wait was cancelled, or the server restarted. A
// later commit that writes something waits for both.
static bool await_standby(pg_connection *c, int64_t listener, pg_error *e) {
    pg_begin(c, PG_READ_COMMITTED);
    pg_send(c, TOUCH_SQL, PG_VALUES(PG_INTEGER(listener)));
    return pg_commit(c, e);
}

// Returns the index and the rejection of each key that is there, or NULL on failure.
static pg_rows *look(pg_connection *c, int64_t listener, const inbox_key *keys, size_t count,
                     pg_error *e) {
    buffer array = array_of(keys, count);
    pg_rows *rows;
    pg_begin(c, PG_READ_COMMITTED);
    pg_send(c, "SET LOCAL enable_seqscan = off", PG_NO_VALUES);
    pg_ask(c, LOOK_SQL, PG_VALUES(PG_BYTES(buffer_bytes(&array))), &rows);
    buffer_free(&array);
    if (pg_commit(c, e) && (!pg_row_count(rows) || await_standby(c, listener, e)))
        return rows;
    pg_rows_free(rows);
    return NULL;
}

bool pg_inbox_look(pg_connection *c, int64_t listener, const inbox_key *keys, size_t count,
                   bool *found, pg_error *e) {
    pg_rows *rows = look(c, listener, keys, count, e);
    if (!rows)
        return false;
    memset(found, 0, count * sizeof *found);
    for (int row = 0; row < pg_row_count(rows); row++)
        found[pg_integer(rows, row, 0)] = true;
    pg_rows_free(rows);
    return true;
}

bool pg_inbox_look_for_rejections(pg_connection *c, int64_t listener, const inbox_key *keys,
                                  size_t count, char **reasons, pg_error *e) {
    pg_rows *rows = look(c, listener, keys, count, e);
    if (!rows)
        return false;
    for (int row = 0; row < pg_row_count(rows); row++)
        reasons[pg_integer(rows, row, 0)] = memory_text(pg_bytes(rows, row, 1));
    pg_rows_free(rows);
    return true;
}

void pg_inbox_record_rejections(pg_connection *c, int64_t listener, const inbox_key *keys,
                                size_t count, char *const *reasons) {
    buffer array = array_of(keys, count), texts = {0};
    pg_array_start(&texts, PG_BYTEA);
    for (size_t i = 0; i < count; i++)
        pg_array_add(&texts, bytes_of(reasons[i]));
    pg_send(c, RECORD_REJECTIONS_SQL,
            PG_VALUES(PG_BYTES(buffer_bytes(&array)), PG_INTEGER(listener),
                      PG_BYTES(buffer_bytes(&texts))));
    buffer_free(&array);
    buffer_free(&texts);
}

void pg_inbox_record(pg_connection *c, int64_t listener, const inbox_key *keys, size_t count) {
    buffer array = array_of(keys, count);
    pg_send(c, RECORD_SQL, PG_VALUES(PG_BYTES(buffer_bytes(&array)), PG_INTEGER(listener)));
    buffer_free(&array);
}

bool pg_inbox_repeated(const pg_error *e) {
    return strcmp(e->schema, "moonbean") == 0 && strcmp(e->constraint, "inbox_pkey") == 0;
}

void pg_inbox_prune(pg_connection *c, int64_t listener, int64_t window_ms, int64_t most) {
    pg_send(c, MOVE_HORIZON_SQL, PG_VALUES(PG_INTEGER(listener), PG_INTEGER(window_ms)));
    pg_send(c, PRUNE_SQL, PG_VALUES(PG_INTEGER(listener), PG_INTEGER(most)));
}
