#include "store/ledger.h"

#include "store/query.h"

#include <xxhash.h>

#define ERASE_RUNS 128
#define ERASE_RETRIES 4096

const char ledger_schema[] =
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

enum {
    QUEUES,
    RUNS,
    RETRIES,
    DUE_RUNS, // and the next, by ledger_timer
    EXPIRED_RUNS,
    DUE_RETRIES,
    HOLDING_RETRIES,
    NEXT_DELAY, // and the next two, by ledger_timer
    NEXT_EXPIRY,
    NEXT_RETRY,
    LAST_SEGMENT,
    SEGMENT,
    CHARGES,
    VALUE,
    PUT_QUEUE,
    PUT_SEGMENT,
    SHRINK_SEGMENT,
    PUT_CHARGE,
    PUT_RUN,
    MOVE_RUN,
    PUT_RETRY,
    PUT_VALUE,
    DELETE_QUEUE,
    DELETE_SEGMENT,
    DELETE_CHARGES,
    DELETE_RUN,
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
    [RUNS] =
        "SELECT * FROM main.moonbean_runs WHERE queue = ? AND key >= ? AND key < ? ORDER BY key",
    [RETRIES] = "SELECT * FROM main.moonbean_retries WHERE queue = ? AND place >= ? AND place < ?"
                " ORDER BY place",
    [DUE_RUNS] = "SELECT * FROM " BY_DUE " AND due <= ? ORDER BY due",
    [EXPIRED_RUNS] = "SELECT * FROM " BY_EXPIRY " AND expires <= ? ORDER BY expires",
    [DUE_RETRIES] = "SELECT * FROM " BY_RETRY " ORDER BY due",
    [HOLDING_RETRIES] = "SELECT * FROM main.moonbean_retries INDEXED BY moonbean_retries_holding"
                        " WHERE due > ? AND (group_hash OR holder_hash)",
    [NEXT_DELAY] = "SELECT due FROM " BY_DUE " AND due > ? ORDER BY due",
    [NEXT_EXPIRY] = "SELECT expires FROM " BY_EXPIRY " AND expires > ? ORDER BY expires",
    [NEXT_RETRY] = "SELECT due FROM " BY_RETRY " ORDER BY due",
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
    [PUT_RUN] = "REPLACE INTO main.moonbean_runs VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
    [MOVE_RUN] = "UPDATE OR FAIL main.moonbean_runs SET key = ?3, due = 0"
                 " WHERE queue = ?1 AND key = ?2",
    [PUT_RETRY] = "REPLACE INTO main.moonbean_retries VALUES (?, ?, ?, ?, ?, ?, ?)",
    [PUT_VALUE] = "REPLACE INTO main.moonbean_values VALUES (?, ?)",
    [DELETE_QUEUE] = "DELETE FROM main.moonbean_queues WHERE id = ?",
    [DELETE_SEGMENT] = "DELETE FROM main.moonbean_segments WHERE id = ?1 AND NOT EXISTS"
                       " (SELECT 1 FROM " BY_SEGMENT ")",
    [DELETE_CHARGES] =
        "DELETE FROM main.moonbean_charges WHERE segment = ? RETURNING quota, -bytes",
    [DELETE_RUN] = "DELETE FROM main.moonbean_runs WHERE queue = ? AND key = ?",
    [DELETE_RETRY] = "DELETE FROM main.moonbean_retries WHERE queue = ? AND place = ?",
    [DELETE_RETRIES] = "DELETE FROM main.moonbean_retries WHERE queue = ?1 AND place IN"
                       " (SELECT place FROM main.moonbean_retries WHERE queue = ?1 LIMIT ?2)",
    [DELETE_VALUE] = "DELETE FROM main.moonbean_values WHERE key = ?",
};
// NOLINTEND(bugprone-suspicious-missing-comma)

struct ledger {
    store *store;
    sqlite3 *reader;
    query_set *on_reader, *writes;
    query_set *reads; // one of those two
    // These two belong to whoever holds the writer.
    bool charged; // the table of charges may have rows
    ARRAY(ledger_charge) uncommitted_charges;
};

typedef struct {
    union {
        ledger_queue_visitor *queue;
        ledger_run_visitor *run;
        ledger_retry_visitor *retry;
        ledger_segment_visitor *segment;
    };
    void *user;
    bool damaged;
} visitor;

// Covers what says which messages are unfinished. It is cut to take four bytes in the row.
static int32_t run_checksum(int64_t queue, int64_t segment, int64_t present) {
    return (int32_t)XXH3_64bits((int64_t[]){queue, segment, present}, 3 * sizeof(int64_t));
}

static void call_run_checksum(sqlite3_context *call, int count, sqlite3_value **values) {
    (void)count;
    sqlite3_result_int(call,
                       run_checksum(sqlite3_value_int64(values[0]), sqlite3_value_int64(values[1]),
                                    sqlite3_value_int64(values[2])));
}

static void call_count_bits(sqlite3_context *call, int count, sqlite3_value **values) {
    (void)count;
    sqlite3_result_int(call, __builtin_popcountll((uint64_t)sqlite3_value_int64(values[0])));
}

bool ledger_add_functions(sqlite3 *db, fault *f) {
    int flags = SQLITE_UTF8 | SQLITE_DETERMINISTIC | SQLITE_DIRECTONLY;
    return (sqlite3_create_function(db, "moonbean_run_checksum", 3, flags, NULL, call_run_checksum,
                                    NULL, NULL) == SQLITE_OK &&
            sqlite3_create_function(db, "moonbean_count_bits", 1, flags, NULL, call_count_bits,
                                    NULL, NULL) == SQLITE_OK) ||
           query_fault(db, f);
}

ledger *ledger_open(store *s, fault *f) {
    sqlite3 *reader = store_connect(s, f);
    if (!reader)
        return NULL;
    ledger *l = NEW(ledger);
    l->store = s;
    l->reader = reader;
    l->reads = l->on_reader = query_open(reader, statements, COUNT_OF(statements));
    l->writes = query_open(store_db(s), statements, COUNT_OF(statements));
    return l;
}

void ledger_close(ledger *l) {
    if (!l)
        return;
    query_close(l->on_reader);
    query_close(l->writes);
    sqlite3_close(l->reader);
    free(l->uncommitted_charges.items);
    free(l);
}

sqlite3 *ledger_reader(ledger *l) {
    return l->reader;
}

void ledger_borrow_writer(ledger *l) {
    if (store_borrow(l->store))
        l->reads = l->writes;
}

void ledger_return_writer(ledger *l) {
    if (l->reads == l->writes)
        store_release(l->store);
    l->reads = l->on_reader;
}

#define INT(column) sqlite3_column_int64(row, column)

static bool visit_queue(sqlite3_stmt *row, void *user) {
    visitor *v = user;
    return v->queue(&(ledger_queue){INT(0),
                                    query_bytes(row, 1),
                                    query_bytes(row, 2),
                                    query_bytes(row, 3),
                                    {INT(4), INT(5), INT(6), INT(7), INT(8), INT(9), INT(10)}},
                    v->user);
}

static bool visit_run(sqlite3_stmt *row, void *user) {
    visitor *v = user;
    v->damaged = INT(7) != run_checksum(INT(0), INT(2), INT(3));
    return !v->damaged &&
           v->run(&(ledger_run){INT(0), INT(1), INT(2), (uint64_t)INT(3), INT(4), INT(5), INT(6)},
                  v->user);
}

static bool each_run(query_set *set, int statement, const query_argument *arguments,
                     ledger_run_visitor *visit, void *user, fault *f) {
    visitor v = {.run = visit, .user = user};
    return query_each(set, statement, arguments, visit_run, &v, f) &&
           (!v.damaged ||
            fault_set(f, FAULT_DAMAGED, "the database's record of a queue is damaged"));
}

static bool visit_retry(sqlite3_stmt *row, void *user) {
    visitor *v = user;
    return v->retry(
        &(ledger_retry){INT(0), INT(1), INT(2), INT(3), INT(4), INT(5), query_bytes(row, 6)},
        v->user);
}

bool ledger_each_queue(ledger *l, ledger_queue_visitor *visit, void *user, fault *f) {
    return query_each(l->reads, QUEUES, NULL, visit_queue, &(visitor){.queue = visit, .user = user},
                      f);
}

bool ledger_each_run(ledger *l, int64_t queue, int64_t first, int64_t end,
                     ledger_run_visitor *visit, void *user, fault *f) {
    return each_run(l->reads, RUNS, Q_ARGS(Q_INT(queue), Q_INT(first), Q_INT(end)), visit, user, f);
}

bool ledger_each_retry(ledger *l, int64_t queue, int64_t first, int64_t end,
                       ledger_retry_visitor *visit, void *user, fault *f) {
    return query_each(l->reads, RETRIES, Q_ARGS(Q_INT(queue), Q_INT(first), Q_INT(end)),
                      visit_retry, &(visitor){.retry = visit, .user = user}, f);
}

bool ledger_each_due_run(ledger *l, ledger_timer timer, int64_t until_ms, ledger_run_visitor *visit,
                         void *user, fault *f) {
    return each_run(l->reads, DUE_RUNS + (int)timer, Q_ARGS(Q_INT(until_ms)), visit, user, f);
}

bool ledger_each_due_retry(ledger *l, int64_t after_ms, ledger_retry_visitor *visit, void *user,
                           fault *f) {
    return query_each(l->reads, DUE_RETRIES, Q_ARGS(Q_INT(after_ms)), visit_retry,
                      &(visitor){.retry = visit, .user = user}, f);
}

bool ledger_each_holding_retry(ledger *l, int64_t after_ms, ledger_retry_visitor *visit, void *user,
                               fault *f) {
    return query_each(l->reads, HOLDING_RETRIES, Q_ARGS(Q_INT(after_ms)), visit_retry,
                      &(visitor){.retry = visit, .user = user}, f);
}

bool ledger_next_due(ledger *l, ledger_timer timer, int64_t after_ms, int64_t *due_ms, fault *f) {
    *due_ms = INT64_MAX;
    return query_integer(l->reads, NEXT_DELAY + (int)timer, Q_ARGS(Q_INT(after_ms)), due_ms, f);
}

bool ledger_last_segment(ledger *l, int64_t *id, fault *f) {
    *id = 0;
    return query_integer(l->reads, LAST_SEGMENT, NULL, id, f);
}

static bool copy_column(sqlite3_stmt *row, void *out) {
    bytes content = query_bytes(row, 0);
    *(bytes *)out = (bytes){memory_text(content), content.len};
    return false;
}

bool ledger_read_value(ledger *l, bytes key, char **content, size_t *size, fault *f) {
    bytes copy = NO_BYTES;
    bool succeeded = query_each(l->reads, VALUE, Q_ARGS(Q_TEXT(key)), copy_column, &copy, f);
    *content = (char *)copy.ptr;
    *size = copy.len;
    return succeeded;
}

static bool visit_segment(sqlite3_stmt *row, void *user) {
    visitor *v = user;
    v->segment(&(stored_segment){INT(0), query_bytes(row, 1), query_bytes(row, 2)}, v->user);
    return false;
}

bool ledger_read_segment(ledger *l, int64_t id, ledger_segment_visitor *visit, void *user,
                         fault *f) {
    return query_each(l->reads, SEGMENT, Q_ARGS(Q_INT(id)), visit_segment,
                      &(visitor){.segment = visit, .user = user}, f);
}

static bool note_charge(sqlite3_stmt *row, void *user) {
    ledger *l = user;
    l->charged = true;
    ARRAY_PUSH(l->uncommitted_charges, (ledger_charge){INT(0), INT(1)});
    return true;
}

bool ledger_load_charges(ledger *l, ledger_charge_visitor *visit, void *user, fault *f) {
    bool read = query_each(l->reads, CHARGES, NULL, note_charge, l, f);
    ledger_end_charges(l, visit, user);
    return read;
}

void ledger_end_charges(ledger *l, ledger_charge_visitor *visit, void *user) {
    for (size_t i = 0; visit && i < l->uncommitted_charges.count; i++)
        visit(&l->uncommitted_charges.items[i], user);
    l->uncommitted_charges.count = 0;
}

bool ledger_put_charge(ledger *l, int64_t segment, ledger_charge charge, fault *f) {
    l->charged = true;
    ARRAY_PUSH(l->uncommitted_charges, charge);
    return query_run(l->writes, PUT_CHARGE,
                     Q_ARGS(Q_INT(segment), Q_INT(charge.quota), Q_INT(charge.bytes)), f);
}

static bool changed_a_row(ledger *l) {
    return sqlite3_changes(store_db(l->store)) > 0;
}

static bool refund(ledger *l, int64_t segment, fault *f) {
    return !l->charged ||
           query_each(l->writes, DELETE_CHARGES, Q_ARGS(Q_INT(segment)), note_charge, l, f);
}

bool ledger_put_queue(ledger *l, const ledger_queue *row, fault *f) {
    const ledger_counts *c = &row->counts;
    return query_run(l->writes, PUT_QUEUE,
                     Q_ARGS(Q_INT(row->id), Q_TEXT(row->name), Q_TEXT(row->topic),
                            Q_TEXT(row->selector), Q_INT(c->depth), Q_INT(c->delayed),
                            Q_INT(c->retrying), Q_INT(c->expired), Q_INT(c->unwanted),
                            Q_INT(c->position), Q_INT(c->damaged)),
                     f);
}

static bool write_segment(ledger *l, int statement, stored_segment row, fault *f) {
    return query_run(l->writes, statement,
                     Q_ARGS(Q_INT(row.id), Q_BLOB(row.slots), Q_BLOB(row.messages)), f);
}

bool ledger_put_segment(ledger *l, stored_segment row, fault *f) {
    return write_segment(l, PUT_SEGMENT, row, f);
}

bool ledger_shrink_segment(ledger *l, stored_segment row, bool *shrunk, fault *f) {
    if (!write_segment(l, SHRINK_SEGMENT, row, f))
        return false;
    *shrunk = changed_a_row(l);
    return !*shrunk || refund(l, row.id, f);
}

bool ledger_put_run(ledger *l, const ledger_run *row, fault *f) {
    if (!row->present)
        return query_run(l->writes, DELETE_RUN, Q_ARGS(Q_INT(row->queue), Q_INT(row->key)), f) &&
               query_run(l->writes, DELETE_SEGMENT, Q_ARGS(Q_INT(row->segment)), f) &&
               (!changed_a_row(l) || refund(l, row->segment, f));
    return query_run(l->writes, PUT_RUN,
                     Q_ARGS(Q_INT(row->queue), Q_INT(row->key), Q_INT(row->segment),
                            Q_INT(row->present), Q_INT(row->oldest_ms), Q_INT(row->expires_ms),
                            Q_INT(row->due_ms),
                            Q_INT(run_checksum(row->queue, row->segment, (int64_t)row->present))),
                     f);
}

bool ledger_move_run(ledger *l, int64_t queue, int64_t key, int64_t new_key, fault *f) {
    return query_run(l->writes, MOVE_RUN, Q_ARGS(Q_INT(queue), Q_INT(key), Q_INT(new_key)), f);
}

bool ledger_put_retry(ledger *l, const ledger_retry *row, fault *f) {
    return query_run(l->writes, PUT_RETRY,
                     Q_ARGS(Q_INT(row->queue), Q_INT(row->place), Q_INT(row->attempts),
                            Q_INT(row->due_ms), Q_INT(row->group), Q_INT(row->holder),
                            Q_TEXT(row->error)),
                     f);
}

bool ledger_delete_retry(ledger *l, int64_t queue, int64_t place, fault *f) {
    return query_run(l->writes, DELETE_RETRY, Q_ARGS(Q_INT(queue), Q_INT(place)), f);
}

bool ledger_put_value(ledger *l, bytes key, bytes content, fault *f) {
    return query_run(l->writes, content.ptr ? PUT_VALUE : DELETE_VALUE,
                     Q_ARGS(Q_TEXT(key), Q_BLOB(content)), f);
}

typedef struct {
    ledger_run rows[ERASE_RUNS];
    size_t count;
} doomed_runs;

static bool doom_run(const ledger_run *row, void *user) {
    doomed_runs *doomed = user;
    doomed->rows[doomed->count] = *row;
    doomed->rows[doomed->count].present = 0;
    return ++doomed->count < ERASE_RUNS;
}

bool ledger_erase_queue(ledger *l, int64_t queue, bool *gone, fault *f) {
    doomed_runs doomed = {.count = 0};
    if (!each_run(l->writes, RUNS, Q_ARGS(Q_INT(queue), Q_INT(0), Q_INT(INT64_MAX)), doom_run,
                  &doomed, f))
        return false;
    for (size_t i = 0; i < doomed.count; i++)
        if (!ledger_put_run(l, &doomed.rows[i], f))
            return false;
    if (!query_run(l->writes, DELETE_RETRIES, Q_ARGS(Q_INT(queue), Q_INT(ERASE_RETRIES)), f))
        return false;
    *gone = doomed.count < ERASE_RUNS && sqlite3_changes(store_db(l->store)) < ERASE_RETRIES;
    return !*gone || query_run(l->writes, DELETE_QUEUE, Q_ARGS(Q_INT(queue)), f);
}
