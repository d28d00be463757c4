#include "store/queue_tables.h"

#include "store/query.h"

#include <xxhash.h>

#define ERASE_CLAIMS 128
#define ERASE_RETRIES 4096

enum {
    QUEUES,
    CLAIMS,
    SEGMENT_CLAIMS,
    RETRIES,
    DUE_CLAIMS, // and the next, by timer_kind
    EXPIRED_CLAIMS,
    DUE_RETRIES,
    HOLDING_RETRIES,
    NEXT_DELAY, // and the next three, by timer_kind
    NEXT_EXPIRY,
    NEXT_RETRY,
    NEXT_KEYED,
    LAST_SEGMENT,
    SEGMENT,
    CHARGES,
    VALUE,
    PUT_QUEUE,
    PUT_SEGMENT,
    SHRINK_SEGMENT,
    PUT_CHARGE,
    PUT_CLAIM,
    MOVE_CLAIM,
    PUT_RETRY,
    PUT_VALUE,
    DELETE_QUEUE,
    DELETE_SEGMENT,
    DELETE_CHARGES,
    DELETE_CLAIM,
    DELETE_RETRY,
    DELETE_RETRIES,
    DELETE_VALUE,
};

// INDEXED BY keeps statistics from a user's ANALYZE from turning these into scans.
#define BY_DUE "main.moonbean_runs INDEXED BY moonbean_runs_due WHERE due > 0"
#define BY_EXPIRY                                                                                  \
    "main.moonbean_runs INDEXED BY moonbean_runs_expires WHERE expires > 0 AND due = 0"
#define BY_SEGMENT "main.moonbean_runs INDEXED BY moonbean_runs_segment WHERE segment = ?1"
#define BY_RETRY "main.moonbean_retries INDEXED BY moonbean_retries_due WHERE due > ?"

// NOLINTBEGIN(bugprone-suspicious-missing-comma)
static const char *const statements[] = {
    [QUEUES] = "SELECT * FROM main.moonbean_queues",
    [CLAIMS] =
        "SELECT * FROM main.moonbean_runs WHERE queue = ? AND key >= ? AND key < ? ORDER BY key",
    [SEGMENT_CLAIMS] = "SELECT * FROM " BY_SEGMENT,
    [RETRIES] = "SELECT * FROM main.moonbean_retries WHERE queue = ? AND place >= ? AND place < ?"
                " ORDER BY place",
    [DUE_CLAIMS] = "SELECT * FROM " BY_DUE " AND due <= ? ORDER BY due",
    [EXPIRED_CLAIMS] = "SELECT * FROM " BY_EXPIRY " AND expires <= ? ORDER BY expires",
    [DUE_RETRIES] = "SELECT * FROM " BY_RETRY " ORDER BY due",
    [HOLDING_RETRIES] = "SELECT * FROM main.moonbean_retries INDEXED BY moonbean_retries_holding"
                        " WHERE due > ? AND (group_hash OR holder_hash)",
    [NEXT_DELAY] = "SELECT due FROM " BY_DUE " AND due > ? ORDER BY due",
    [NEXT_EXPIRY] = "SELECT expires FROM " BY_EXPIRY " AND expires > ? ORDER BY expires",
    [NEXT_RETRY] = "SELECT due FROM " BY_RETRY " ORDER BY due",
    [NEXT_KEYED] =
        "SELECT min(id) >> " TEXT_OF(TIMER_TURN_BITS) " FROM main.moonbean_timers"
                                                      " WHERE id > ? << " TEXT_OF(TIMER_TURN_BITS),
    [LAST_SEGMENT] =
        "SELECT max(id) FROM (SELECT max(id) AS id FROM main.moonbean_segments UNION ALL"
        " SELECT max(segment) FROM main.moonbean_runs INDEXED BY moonbean_runs_segment)",
    [SEGMENT] = "SELECT * FROM main.moonbean_segments WHERE id = ?",
    [CHARGES] = "SELECT quota, sum(bytes) FROM main.moonbean_charges GROUP BY quota",
    [VALUE] = "SELECT value FROM main.moonbean_values WHERE key = ?",
    [PUT_QUEUE] = "REPLACE INTO main.moonbean_queues VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
    [PUT_SEGMENT] = "INSERT OR FAIL INTO main.moonbean_segments VALUES (?, ?, ?)",
    [SHRINK_SEGMENT] = "UPDATE OR FAIL main.moonbean_segments SET slots = ?2, messages = ?3"
                       " WHERE id = ?1 AND (SELECT count(*) FROM " BY_SEGMENT ") = 1",
    [PUT_CHARGE] = "INSERT INTO main.moonbean_charges VALUES (?1, ?2, ?3)"
                   " ON CONFLICT DO UPDATE SET bytes = bytes + ?3",
    [PUT_CLAIM] = "REPLACE INTO main.moonbean_runs VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
    [MOVE_CLAIM] = "UPDATE OR FAIL main.moonbean_runs SET key = ?3, due = 0"
                   " WHERE queue = ?1 AND key = ?2",
    [PUT_RETRY] = "REPLACE INTO main.moonbean_retries VALUES (?, ?, ?, ?, ?, ?, ?)",
    [PUT_VALUE] = "REPLACE INTO main.moonbean_values VALUES (?, ?)",
    [DELETE_QUEUE] = "DELETE FROM main.moonbean_queues WHERE id = ?",
    [DELETE_SEGMENT] = "DELETE FROM main.moonbean_segments WHERE id = ?1 AND NOT EXISTS"
                       " (SELECT 1 FROM " BY_SEGMENT ")",
    [DELETE_CHARGES] =
        "DELETE FROM main.moonbean_charges WHERE segment = ? RETURNING quota, -bytes",
    [DELETE_CLAIM] = "DELETE FROM main.moonbean_runs WHERE queue = ? AND key = ?",
    [DELETE_RETRY] = "DELETE FROM main.moonbean_retries WHERE queue = ? AND place = ?",
    [DELETE_RETRIES] = "DELETE FROM main.moonbean_retries WHERE queue = ?1 AND place IN"
                       " (SELECT place FROM main.moonbean_retries WHERE queue = ?1 LIMIT ?2)",
    [DELETE_VALUE] = "DELETE FROM main.moonbean_values WHERE key = ?",
};
// NOLINTEND(bugprone-suspicious-missing-comma)

struct queue_tables {
    sqlite3 *db;
    query_set *queries;
    timer_table *timers;
    bool charged; // the table of charges may have rows
    ARRAY(charge_row) uncommitted_charges;
};

typedef struct {
    union {
        queue_visitor *queue;
        claim_visitor *claim;
        retry_visitor *retry;
        segment_visitor *segment;
    };
    void *user;
    bool damaged;
} visitor;

// Covers what says which messages are unfinished. It is cut to take four bytes in the row.
static int32_t claim_checksum(int64_t queue, int64_t segment, int64_t present) {
    return (int32_t)XXH3_64bits((int64_t[]){queue, segment, present}, 3 * sizeof(int64_t));
}

static void call_claim_checksum(sqlite3_context *call, int count, sqlite3_value **values) {
    (void)count;
    sqlite3_result_int(call, claim_checksum(sqlite3_value_int64(values[0]),
                                            sqlite3_value_int64(values[1]),
                                            sqlite3_value_int64(values[2])));
}

static void call_count_bits(sqlite3_context *call, int count, sqlite3_value **values) {
    (void)count;
    sqlite3_result_int(call, __builtin_popcountll((uint64_t)sqlite3_value_int64(values[0])));
}

bool queue_tables_add_functions(sqlite3 *db, fault *f) {
    int flags = SQLITE_UTF8 | SQLITE_DETERMINISTIC | SQLITE_DIRECTONLY;
    return (sqlite3_create_function(db, "moonbean_run_checksum", 3, flags, NULL,
                                    call_claim_checksum, NULL, NULL) == SQLITE_OK &&
            sqlite3_create_function(db, "moonbean_count_bits", 1, flags, NULL, call_count_bits,
                                    NULL, NULL) == SQLITE_OK) ||
           query_fault(db, f);
}

queue_tables *queue_tables_open(sqlite3 *db) {
    queue_tables *t = NEW(queue_tables);
    t->db = db;
    t->queries = query_open(db, statements, COUNT_OF(statements));
    return t;
}

void queue_tables_close(queue_tables *t) {
    if (!t)
        return;
    query_close(t->queries);
    free(t->uncommitted_charges.items);
    free(t);
}

void queue_tables_tidy_timers(queue_tables *t, timer_table *timers) {
    t->timers = timers;
}

#define INT(column) sqlite3_column_int64(row, column)

static bool visit_queue(sqlite3_stmt *row, void *user) {
    visitor *v = user;
    return v->queue(&(queue_row){INT(0),
                                 query_bytes(row, 1),
                                 query_bytes(row, 2),
                                 query_bytes(row, 3),
                                 {INT(4), INT(5), INT(6), INT(7), INT(8), INT(9), INT(10)}},
                    v->user);
}

static bool visit_claim(sqlite3_stmt *row, void *user) {
    visitor *v = user;
    v->damaged = INT(7) != claim_checksum(INT(0), INT(2), INT(3));
    return !v->damaged &&
           v->claim(&(claim_row){INT(0), INT(1), INT(2), (uint64_t)INT(3), INT(4), INT(5), INT(6)},
                    v->user);
}

static bool each_claim(query_set *set, int statement, const query_argument *arguments,
                       claim_visitor *visit, void *user, fault *f) {
    visitor v = {.claim = visit, .user = user};
    return query_each(set, statement, arguments, visit_claim, &v, f) &&
           (!v.damaged ||
            fault_set(f, FAULT_DAMAGED, "the database's record of a queue is damaged"));
}

static bool visit_retry(sqlite3_stmt *row, void *user) {
    visitor *v = user;
    return v->retry(
        &(retry_row){INT(0), INT(1), INT(2), INT(3), INT(4), INT(5), query_bytes(row, 6)}, v->user);
}

bool queue_tables_each_queue(queue_tables *t, queue_visitor *visit, void *user, fault *f) {
    return query_each(t->queries, QUEUES, NULL, visit_queue,
                      &(visitor){.queue = visit, .user = user}, f);
}

bool queue_tables_each_claim(queue_tables *t, int64_t queue, int64_t first, int64_t end,
                             claim_visitor *visit, void *user, fault *f) {
    return each_claim(t->queries, CLAIMS, Q_ARGS(Q_INT(queue), Q_INT(first), Q_INT(end)), visit,
                      user, f);
}

bool queue_tables_each_claim_on(queue_tables *t, int64_t segment, claim_visitor *visit, void *user,
                                fault *f) {
    return each_claim(t->queries, SEGMENT_CLAIMS, Q_ARGS(Q_INT(segment)), visit, user, f);
}

bool queue_tables_each_retry(queue_tables *t, int64_t queue, int64_t first, int64_t end,
                             retry_visitor *visit, void *user, fault *f) {
    return query_each(t->queries, RETRIES, Q_ARGS(Q_INT(queue), Q_INT(first), Q_INT(end)),
                      visit_retry, &(visitor){.retry = visit, .user = user}, f);
}

bool queue_tables_each_due_claim(queue_tables *t, timer_kind timer, int64_t until_ms,
                                 claim_visitor *visit, void *user, fault *f) {
    return each_claim(t->queries, DUE_CLAIMS + (int)timer, Q_ARGS(Q_INT(until_ms)), visit, user, f);
}

bool queue_tables_each_due_retry(queue_tables *t, int64_t after_ms, retry_visitor *visit,
                                 void *user, fault *f) {
    return query_each(t->queries, DUE_RETRIES, Q_ARGS(Q_INT(after_ms)), visit_retry,
                      &(visitor){.retry = visit, .user = user}, f);
}

bool queue_tables_each_holding_retry(queue_tables *t, int64_t after_ms, retry_visitor *visit,
                                     void *user, fault *f) {
    return query_each(t->queries, HOLDING_RETRIES, Q_ARGS(Q_INT(after_ms)), visit_retry,
                      &(visitor){.retry = visit, .user = user}, f);
}

bool queue_tables_next_due(queue_tables *t, timer_kind timer, int64_t after_ms, int64_t *due_ms,
                           fault *f) {
    *due_ms = INT64_MAX;
    return query_integer(t->queries, NEXT_DELAY + (int)timer, Q_ARGS(Q_INT(after_ms)), due_ms, f);
}

bool queue_tables_last_segment(queue_tables *t, int64_t *id, fault *f) {
    *id = 0;
    return query_integer(t->queries, LAST_SEGMENT, NULL, id, f);
}

static bool copy_column(sqlite3_stmt *row, void *out) {
    bytes content = query_bytes(row, 0);
    *(bytes *)out = (bytes){memory_text(content), content.len};
    return false;
}

bool queue_tables_read_value(queue_tables *t, bytes key, char **content, size_t *size, fault *f) {
    bytes copy = NO_BYTES;
    bool succeeded = query_each(t->queries, VALUE, Q_ARGS(Q_TEXT(key)), copy_column, &copy, f);
    *content = (char *)copy.ptr;
    *size = copy.len;
    return succeeded;
}

static bool visit_segment(sqlite3_stmt *row, void *user) {
    visitor *v = user;
    v->segment(&(stored_segment){INT(0), query_bytes(row, 1), query_bytes(row, 2)}, v->user);
    return false;
}

bool queue_tables_read_segment(queue_tables *t, int64_t id, segment_visitor *visit, void *user,
                               fault *f) {
    return query_each(t->queries, SEGMENT, Q_ARGS(Q_INT(id)), visit_segment,
                      &(visitor){.segment = visit, .user = user}, f);
}

static bool note_charge(sqlite3_stmt *row, void *user) {
    queue_tables *t = user;
    t->charged = true;
    ARRAY_PUSH(t->uncommitted_charges, (charge_row){INT(0), INT(1)});
    return true;
}

bool queue_tables_load_charges(queue_tables *t, charge_visitor *visit, void *user, fault *f) {
    bool read = query_each(t->queries, CHARGES, NULL, note_charge, t, f);
    queue_tables_end_charges(t, visit, user);
    return read;
}

void queue_tables_end_charges(queue_tables *t, charge_visitor *visit, void *user) {
    for (size_t i = 0; visit && i < t->uncommitted_charges.count; i++)
        visit(&t->uncommitted_charges.items[i], user);
    t->uncommitted_charges.count = 0;
}

bool queue_tables_put_charge(queue_tables *t, int64_t segment, charge_row charge, fault *f) {
    t->charged = true;
    ARRAY_PUSH(t->uncommitted_charges, charge);
    return query_run(t->queries, PUT_CHARGE,
                     Q_ARGS(Q_INT(segment), Q_INT(charge.quota), Q_INT(charge.bytes)), f);
}

static bool changed_a_row(queue_tables *t) {
    return sqlite3_changes(t->db) > 0;
}

static bool refund(queue_tables *t, int64_t segment, fault *f) {
    return !t->charged ||
           query_each(t->queries, DELETE_CHARGES, Q_ARGS(Q_INT(segment)), note_charge, t, f);
}

bool queue_tables_put_queue(queue_tables *t, const queue_row *row, fault *f) {
    const queue_counts *c = &row->counts;
    return query_run(t->queries, PUT_QUEUE,
                     Q_ARGS(Q_INT(row->id), Q_TEXT(row->name), Q_TEXT(row->topic),
                            Q_TEXT(row->selector), Q_INT(c->depth), Q_INT(c->delayed),
                            Q_INT(c->retrying), Q_INT(c->expired), Q_INT(c->unwanted),
                            Q_INT(c->position), Q_INT(c->damaged)),
                     f);
}

static bool write_segment(queue_tables *t, int statement, stored_segment row, fault *f) {
    return query_run(t->queries, statement,
                     Q_ARGS(Q_INT(row.id), Q_BLOB(row.slots), Q_BLOB(row.messages)), f);
}

bool queue_tables_put_segment(queue_tables *t, stored_segment row, fault *f) {
    return write_segment(t, PUT_SEGMENT, row, f);
}

bool queue_tables_shrink_segment(queue_tables *t, stored_segment row, bool *shrunk, fault *f) {
    if (!write_segment(t, SHRINK_SEGMENT, row, f))
        return false;
    *shrunk = changed_a_row(t);
    return !*shrunk || refund(t, row.id, f);
}

static bool delete_unclaimed(queue_tables *t, int64_t segment, fault *f) {
    if (!query_run(t->queries, DELETE_SEGMENT, Q_ARGS(Q_INT(segment)), f))
        return false;
    return !changed_a_row(t) || (refund(t, segment, f) &&
                                 (!t->timers || timer_table_forget_segment(t->timers, segment, f)));
}

bool queue_tables_put_claim(queue_tables *t, const claim_row *row, fault *f) {
    if (!row->present)
        return query_run(t->queries, DELETE_CLAIM, Q_ARGS(Q_INT(row->queue), Q_INT(row->key)), f) &&
               delete_unclaimed(t, row->segment, f);
    return query_run(t->queries, PUT_CLAIM,
                     Q_ARGS(Q_INT(row->queue), Q_INT(row->key), Q_INT(row->segment),
                            Q_INT(row->present), Q_INT(row->oldest_ms), Q_INT(row->expires_ms),
                            Q_INT(row->due_ms),
                            Q_INT(claim_checksum(row->queue, row->segment, (int64_t)row->present))),
                     f);
}

bool queue_tables_move_claim(queue_tables *t, int64_t queue, int64_t key, int64_t new_key,
                             fault *f) {
    return query_run(t->queries, MOVE_CLAIM, Q_ARGS(Q_INT(queue), Q_INT(key), Q_INT(new_key)), f);
}

bool queue_tables_put_retry(queue_tables *t, const retry_row *row, fault *f) {
    return query_run(t->queries, PUT_RETRY,
                     Q_ARGS(Q_INT(row->queue), Q_INT(row->place), Q_INT(row->attempts),
                            Q_INT(row->due_ms), Q_INT(row->group), Q_INT(row->holder),
                            Q_TEXT(row->error)),
                     f);
}

bool queue_tables_delete_retry(queue_tables *t, int64_t queue, int64_t place, fault *f) {
    return query_run(t->queries, DELETE_RETRY, Q_ARGS(Q_INT(queue), Q_INT(place)), f);
}

bool queue_tables_put_value(queue_tables *t, bytes key, bytes content, fault *f) {
    return query_run(t->queries, content.ptr ? PUT_VALUE : DELETE_VALUE,
                     Q_ARGS(Q_TEXT(key), Q_BLOB(content)), f);
}

typedef struct {
    claim_row rows[ERASE_CLAIMS];
    size_t count;
} doomed_claims;

static bool doom_claim(const claim_row *row, void *user) {
    doomed_claims *doomed = user;
    doomed->rows[doomed->count] = *row;
    doomed->rows[doomed->count].present = 0;
    return ++doomed->count < ERASE_CLAIMS;
}

bool queue_tables_erase_queue(queue_tables *t, int64_t queue, bool *gone, fault *f) {
    doomed_claims doomed = {.count = 0};
    if (!each_claim(t->queries, CLAIMS, Q_ARGS(Q_INT(queue), Q_INT(0), Q_INT(INT64_MAX)),
                    doom_claim, &doomed, f))
        return false;
    for (size_t i = 0; i < doomed.count; i++)
        if (!queue_tables_put_claim(t, &doomed.rows[i], f))
            return false;
    if (!query_run(t->queries, DELETE_RETRIES, Q_ARGS(Q_INT(queue), Q_INT(ERASE_RETRIES)), f))
        return false;
    *gone = doomed.count < ERASE_CLAIMS && sqlite3_changes(t->db) < ERASE_RETRIES;
    return !*gone || query_run(t->queries, DELETE_QUEUE, Q_ARGS(Q_INT(queue)), f);
}
