#include "transaction/postgres/ledger.h"

#include "base/hash_table.h"
#include "base/lock.h"
#include "broker/status.h"

#define STORE_NAME_KEY BYTES("postgres/store")

#define AWAIT_SQL "SELECT pg_advisory_xact_lock(number) FROM unnest($1::int8[]) AS number"
// It writes, so that its commit waits until a synchronous standby has the entries too.
#define READ_SQL                                                                                   \
    "UPDATE moonbean.ledger SET queue = queue WHERE store = $1 RETURNING entry, queue, keys"
#define RECORD_SQL "INSERT INTO moonbean.ledger VALUES ($1, $2, $3, $4)"
#define PRUNE_SQL "DELETE FROM moonbean.ledger WHERE store = $1 AND entry = ANY ($2::int8[])"

typedef ARRAY(int64_t) numbers;

// A message of an entry that was read. It may or may not come again, until its queue is empty.
typedef struct {
    ledger_key key;
    int64_t entry, queue;
} leftover;

struct ledger {
    pg_server *server;
    ledger *next;
    _Atomic int64_t store;
    _Atomic uint64_t doubts, resolved; // how many there have been
    _Atomic uint64_t generation;       // the server's, at the last reading
    atomic_bool has_leftovers;
    // `lock` protects these, and changes to those above.
    numbers doubted;           // entries whose transactions are to be waited for
    numbers spent;             // entries to delete
    ARRAY(leftover) leftovers; // in order of key
};

static ranked_lock lock = RANKED_LOCK(LOCK_LEAF);
static ledger *ledgers;

ledger *ledger_of(pg_server *server) {
    ledger *l;
    lock_take(&lock);
    LL_SEARCH_SCALAR(ledgers, l, server, server);
    if (!l) {
        l = NEW(ledger);
        l->server = server;
        LL_PREPEND(ledgers, l);
    }
    lock_drop(&lock);
    return l;
}

// Several subscriptions' dead letters can share a queue and a message id, and a retried one has
// been in its queue before.
ledger_key ledger_key_of(const delivery *d) {
    bytes id = message_has(d->message, FIELD_LETTER_ID)
                   ? message_field(d->message, FIELD_LETTER_ID)
                   : (bytes){(const char *)&d->message->id, sizeof d->message->id};
    int64_t stay[] = {d->queue, d->position};
    XXH128_hash_t hash = XXH3_128bits_withSeed(id.ptr, id.len, XXH3_64bits(stay, sizeof stay));
    return (ledger_key){{hash.high64, hash.low64}};
}

int64_t ledger_store(const ledger *l) {
    return l->store;
}

void ledger_doubt(ledger *l, int64_t entry) {
    lock_take(&lock);
    if (entry)
        ARRAY_PUSH(l->doubted, entry);
    l->doubts++;
    lock_drop(&lock);
}

bool ledger_in_doubt(const ledger *l) {
    return l->resolved != l->doubts || l->generation != pg_server_generation(l->server);
}

// Threads that race to name the store all choose the same name.
static bool name_store(broker *b, int64_t *store, fault *f) {
    static int64_t fresh;
    lock_take(&lock);
    while (!fresh)
        arc4random_buf(&fresh, sizeof fresh);
    *store = fresh;
    lock_drop(&lock);
    char *stored;
    size_t size;
    if (!broker_read_value(b, STORE_NAME_KEY, &stored, &size, f))
        return false;
    bool named = stored && size == sizeof *store;
    if (named)
        memcpy(store, stored, sizeof *store);
    free(stored);
    keyed_value name = {STORE_NAME_KEY, {(const char *)store, sizeof *store}};
    return named || broker_submit_and_wait(b, &(submission){.values = &name, .value_count = 1}, f);
}

static buffer array_of(const numbers *list) {
    buffer array = {0};
    pg_array_start(&array, PG_INT8);
    for (size_t i = 0; i < list->count; i++)
        pg_array_add_integer(&array, list->items[i]);
    return array;
}

static int compare_keys(const void *a, const void *b) {
    return memcmp(a, b, sizeof(ledger_key));
}

static void keep_leftovers(ledger *l, const pg_rows *rows) {
    l->leftovers.count = 0;
    for (int row = 0; row < pg_row_count(rows); row++) {
        leftover one = {.entry = pg_integer(rows, row, 0), .queue = pg_integer(rows, row, 1)};
        for (bytes keys = pg_bytes(rows, row, 2); keys.len >= sizeof one.key;
             keys = bytes_after(keys, sizeof one.key)) {
            memcpy(&one.key, keys.ptr, sizeof one.key);
            ARRAY_PUSH(l->leftovers, one);
        }
    }
    l->has_leftovers = l->leftovers.count > 0;
    if (l->has_leftovers)
        qsort(l->leftovers.items, l->leftovers.count, sizeof(leftover), compare_keys);
}

bool ledger_resolve(ledger *l, broker *b, pg_connection *c, pg_error *e) {
    int64_t store;
    fault f;
    if (!name_store(b, &store, &f))
        return pg_error_set(e, PG_LOST, "%s", f.text);
    if (!ledger_prune(l, b, c, e))
        return false;
    lock_take(&lock);
    uint64_t doubts = l->doubts;
    buffer awaited = array_of(&l->doubted);
    // The last process may have died with a commit under way.
    if (store != l->store)
        pg_array_add_integer(&awaited, store);
    lock_drop(&lock);
    pg_rows *rows;
    pg_begin(c, PG_READ_COMMITTED);
    pg_send(c, AWAIT_SQL, PG_VALUES(PG_BYTES(buffer_bytes(&awaited))));
    pg_ask(c, READ_SQL, PG_VALUES(PG_INTEGER(store)), &rows);
    bool read = pg_commit(c, e);
    lock_take(&lock);
    if (read && doubts >= l->resolved) {
        keep_leftovers(l, rows);
        if (doubts == l->doubts)
            l->doubted.count = 0;
        l->store = store;
        l->resolved = doubts;
        l->generation = c->generation;
    }
    lock_drop(&lock);
    pg_rows_free(rows);
    buffer_free(&awaited);
    return read;
}

bool ledger_holds(ledger *l, const delivery *d) {
    if (!l->has_leftovers)
        return false;
    ledger_key key = ledger_key_of(d);
    lock_take(&lock);
    bool found = l->has_leftovers && bsearch(&key, l->leftovers.items, l->leftovers.count,
                                             sizeof(leftover), compare_keys);
    lock_drop(&lock);
    return found;
}

void ledger_record(ledger *l, pg_connection *c, int64_t entry, int64_t queue, bytes keys) {
    pg_send(c, RECORD_SQL,
            PG_VALUES(PG_INTEGER(l->store), PG_INTEGER(entry), PG_INTEGER(queue), PG_BYTES(keys)));
}

typedef struct {
    confirm confirm;
    ledger *ledger;
    int64_t entry;
} awaited_entry;

static void on_committed(confirm *c, const commit_proof *proof) {
    (void)proof;
    awaited_entry *a = CONTAINER_OF(c, awaited_entry, confirm);
    lock_take(&lock);
    ARRAY_PUSH(a->ledger->spent, a->entry);
    lock_drop(&lock);
    free(a);
}

static void on_refused(confirm *c, const fault *why) {
    (void)why;
    awaited_entry *a = CONTAINER_OF(c, awaited_entry, confirm);
    ledger_doubt(a->ledger, a->entry);
    free(a);
}

confirm *ledger_await_store(ledger *l, int64_t entry) {
    awaited_entry *a = NEW(awaited_entry);
    *a = (awaited_entry){{.committed = on_committed, .refused = on_refused}, l, entry};
    return &a->confirm;
}

static bool contains(const numbers *list, int64_t number) {
    for (size_t i = list->count; i--;)
        if (list->items[i] == number)
            return true;
    return false;
}

// A message that has been delivered is never delayed again.
static bool has_drained(broker *b, int64_t queue) {
    broker_status status = {0};
    status_read(b, queue - 1, 1, &status);
    const queue_status *q = status.queues.count ? status.queues.items : NULL;
    bool drained = !q || q->id != queue || q->counts.depth == q->counts.delayed;
    status_free(&status);
    return drained;
}

// Only those that were known before their queue was looked at are spent.
static void spend_leftovers(ledger *l, broker *b) {
    numbers queues = {0}, drained = {0};
    lock_take(&lock);
    uint64_t resolved = l->resolved;
    for (size_t i = 0; i < l->leftovers.count; i++)
        if (!contains(&queues, l->leftovers.items[i].queue))
            ARRAY_PUSH(queues, l->leftovers.items[i].queue);
    lock_drop(&lock);
    for (size_t i = 0; i < queues.count; i++)
        if (has_drained(b, queues.items[i]))
            ARRAY_PUSH(drained, queues.items[i]);
    lock_take(&lock);
    size_t kept = 0;
    for (size_t i = 0; i < l->leftovers.count; i++) {
        leftover one = l->leftovers.items[i];
        if (resolved != l->resolved || !contains(&drained, one.queue))
            l->leftovers.items[kept++] = one;
        else if (!contains(&l->spent, one.entry))
            ARRAY_PUSH(l->spent, one.entry);
    }
    l->has_leftovers = (l->leftovers.count = kept) > 0;
    lock_drop(&lock);
    free(queues.items);
    free(drained.items);
}

bool ledger_has_spent_entries(ledger *l) {
    lock_take(&lock);
    bool any = l->spent.count > 0;
    lock_drop(&lock);
    return any;
}

// What a failure leaves is found again as leftovers.
bool ledger_prune(ledger *l, broker *b, pg_connection *c, pg_error *e) {
    if (l->has_leftovers)
        spend_leftovers(l, b);
    lock_take(&lock);
    buffer spent = l->spent.count ? array_of(&l->spent) : (buffer){0};
    l->spent.count = 0;
    lock_drop(&lock);
    if (!spent.len)
        return true;
    pg_begin(c, PG_READ_COMMITTED);
    pg_send(c, PRUNE_SQL, PG_VALUES(PG_INTEGER(l->store), PG_BYTES(buffer_bytes(&spent))));
    buffer_free(&spent);
    if (pg_commit(c, e))
        return true;
    ledger_doubt(l, 0);
    return false;
}
