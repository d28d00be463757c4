// Random ids in a B-tree would dirty a page each, so they are kept in generations that are only
// ever appended to, and are dropped whole once they are out of the window:
//
//   open     an exact set in memory. Each commit appends its new ids to moonbean_dedup_log.
//   sealing  full or old. A slice at a time, it is copied in hash order to moonbean_dedup_buckets.
//   sealed   only a Bloom filter is in memory, and a hit reads one bucket. Its log is swept away.
//
// A row's key is its generation's number and then its own, 32 bits each.
#include "store/dedup.h"

#include "base/lock.h"
#include "base/memory.h"
#include "store/query.h"

#include <assert.h>
#include <xxhash.h>

// A generation holds this many ids, or a share of all that are remembered if that is more, so that
// a lookup has few filters to try however many ids there are.
#define GENERATION_IDS (1 << 18)
#define GENERATION_SHARE 12
#define GENERATIONS_PER_WINDOW 4
#define IDS_PER_LOG_ROW 200
// 19 bits for each id: a filter is wrong about once in 2,000 lookups.
#define IDS_PER_BUCKET 40
#define BLOCKS_PER_BUCKET 3
#define BUCKETS_PER_SLICE 128
#define SWEEP_ROWS 256
// Sealing takes space, so it must not be what fails every commit on a full disk.
#define SEALING_PAUSE_MS 5000

enum { SECRET, LAST_KEY, ALL_SEALED, FILTER, LOG_AFTER, BUCKET };

static const char *const reads[] = {
    [SECRET] = "SELECT secret FROM main.moonbean_dedup_secret",
    [LAST_KEY] = ("SELECT max(key) FROM (SELECT max(key) AS key FROM main.moonbean_dedup_log"
                  " UNION ALL SELECT max(key) FROM main.moonbean_dedup_buckets"
                  " UNION ALL SELECT max(key) FROM main.moonbean_dedup_filters)"),
    [ALL_SEALED] = "SELECT * FROM main.moonbean_dedup_sealed ORDER BY key",
    [FILTER] = "SELECT * FROM main.moonbean_dedup_filters WHERE key >= ? AND key < ?",
    [LOG_AFTER] = "SELECT * FROM main.moonbean_dedup_log WHERE key >= ? ORDER BY key",
    [BUCKET] = "SELECT entries FROM main.moonbean_dedup_buckets WHERE key = ?",
};

enum { LOG, PUT_BUCKET, PUT_FILTER, SEAL, SWEEP_SEALED, SWEEP_BUCKETS, SWEEP_FILTERS, SWEEP_LOG };

#define SWEEP(table)                                                                               \
    "DELETE FROM main." table " WHERE key IN (SELECT key FROM main." table " WHERE key < ? LIMIT " \
    "?)"

// After a restart, sealing starts again over the slices that it had written.
static const char *const writes[] = {
    [LOG] = "INSERT INTO main.moonbean_dedup_log VALUES (?, ?, ?)",
    [PUT_BUCKET] = "REPLACE INTO main.moonbean_dedup_buckets VALUES (?, ?)",
    [PUT_FILTER] = "REPLACE INTO main.moonbean_dedup_filters VALUES (?, ?)",
    [SEAL] = "INSERT INTO main.moonbean_dedup_sealed VALUES (?, ?, ?, ?)",
    [SWEEP_SEALED] = "DELETE FROM main.moonbean_dedup_sealed WHERE key < ?",
    [SWEEP_BUCKETS] = SWEEP("moonbean_dedup_buckets"),
    [SWEEP_FILTERS] = SWEEP("moonbean_dedup_filters"),
    [SWEEP_LOG] = SWEEP("moonbean_dedup_log"),
};

typedef struct {
    int64_t key; // of its first row
    int64_t started_ms, newest_ms;
    // Until it is sealed.
    dedup_set set;
    ARRAY(dedup_entry) uncommitted;
    size_t written; // how many of those are in the open transaction
    int64_t log_rows;
    // From when sealing begins.
    size_t buckets, buckets_written;
    dedup_filter filter;
} generation;

typedef struct {
    int64_t key, started_ms;
    size_t start, count; // of its entries in the plan
} log_row;

// What the commit in progress writes. It shares nothing that lookups or new ids change.
typedef struct {
    ARRAY(log_row) rows;
    ARRAY(dedup_entry) entries;
    generation sealing;                    // a copy, if it has buckets
    bool sweeping, swept;                  // it is to sweep; it has swept the last
    int64_t first_key, first_unsealed_key; // rows before these are garbage
    int64_t made_ms;
    buffer bucket;
} dedup_writes;

struct dedup {
    store *store;
    query_set *writes;
    int64_t window_ms;
    char secret[192];
    ARRAY(generation) generations; // oldest first; the last is open, unless it is sealed
    size_t sealed;                 // how many of them
    int64_t next_key;
    size_t open_limit;
    bool garbage; // there are rows to sweep
    int64_t sealing_resumes_ms;
    buffer scratch;
    dedup_writes plan;

    ranked_lock reading; // guards the rest
    sqlite3 *reader;     // open once there is a sealed generation to read
    query_set *reads;
};

#define KEYS_PER_GENERATION (INT64_C(1) << 32)

static generation *add_generation(dedup *d, int64_t key, int64_t started_ms) {
    ARRAY_PUSH(d->generations,
               (generation){.key = key, .started_ms = started_ms, .newest_ms = started_ms});
    return &d->generations.items[d->generations.count - 1];
}

static generation *open_generation(const dedup *d) {
    if (d->generations.count == d->sealed)
        return NULL;
    assert(d->generations.items);
    return &d->generations.items[d->generations.count - 1];
}

static void free_set(generation *g) {
    dedup_set_free(&g->set);
    free(g->uncommitted.items);
    g->uncommitted.items = NULL;
}

static void drop_oldest(dedup *d) {
    free_set(d->generations.items);
    dedup_filter_free(&d->generations.items->filter);
    ARRAY_REMOVE(d->generations, 0);
    d->sealed -= d->sealed > 0;
    d->garbage = true;
}

static void make_filter(generation *g, size_t buckets) {
    g->buckets = buckets;
    g->filter = dedup_filter_new(buckets * BLOCKS_PER_BUCKET);
}

static int64_t time_of(const generation *g, uint32_t stamp) {
    return g->started_ms + stamp - STAMP_START;
}

static void put(generation *g, const dedup_entry *e) {
    dedup_set_put(&g->set, e);
    if (time_of(g, e->stamp) > g->newest_ms)
        g->newest_ms = time_of(g, e->stamp);
}

static void limit_open_generation(dedup *d) {
    size_t remembered = 0;
    for (size_t i = 0; i < d->sealed; i++)
        remembered += d->generations.items[i].buckets * IDS_PER_BUCKET;
    size_t share = remembered / GENERATION_SHARE;
    d->open_limit = share > GENERATION_IDS ? share : GENERATION_IDS;
}

// SQLite's blobs are not aligned.
static bool next_entry(bytes *entries, dedup_entry *e) {
    if (entries->len < sizeof *e)
        return false;
    memcpy(e, entries->ptr, sizeof *e);
    *entries = bytes_after(*entries, sizeof *e);
    return true;
}

static bool load_secret(sqlite3_stmt *row, void *user) {
    dedup *d = user;
    bytes secret = query_bytes(row, 0);
    if (secret.len == sizeof d->secret)
        memcpy(d->secret, secret.ptr, secret.len);
    return false;
}

static bool load_sealed(sqlite3_stmt *row, void *user) {
    dedup *d = user;
    generation *g = add_generation(d, sqlite3_column_int64(row, 0), sqlite3_column_int64(row, 1));
    g->newest_ms = sqlite3_column_int64(row, 2);
    make_filter(g, (size_t)sqlite3_column_int64(row, 3));
    d->sealed++;
    return true;
}

static bool load_filter(sqlite3_stmt *row, void *user) {
    generation *g = user;
    size_t first = (size_t)(sqlite3_column_int64(row, 0) - g->key) * BLOCKS_PER_BUCKET;
    bytes blocks = query_bytes(row, 1);
    if (blocks.len &&
        first * sizeof(dedup_block) + blocks.len <= g->filter.block_count * sizeof(dedup_block))
        memcpy(g->filter.blocks + first, blocks.ptr, blocks.len);
    return true;
}

static bool load_log(sqlite3_stmt *row, void *user) {
    dedup *d = user;
    int64_t key = sqlite3_column_int64(row, 0), number = key % KEYS_PER_GENERATION;
    generation *g = open_generation(d);
    if (!g || g->key != key - number) {
        g = add_generation(d, key - number, sqlite3_column_int64(row, 1));
        size_t likely_buckets = d->sealed ? d->generations.items[d->sealed - 1].buckets : 0;
        dedup_set_reserve(&g->set, likely_buckets * IDS_PER_BUCKET);
    }
    g->log_rows = number + 1;
    bytes entries = query_bytes(row, 2);
    for (dedup_entry e; next_entry(&entries, &e);)
        put(g, &e);
    return true;
}

static bool connect_reader(dedup *d, fault *f) {
    if (!d->reader && (d->reader = store_connect(d->store, f)))
        d->reads = query_open(d->reader, reads, COUNT_OF(reads));
    return d->reader != NULL;
}

static void close_reader(dedup *d) {
    if (d->reader)
        query_close(d->reads);
    sqlite3_close(d->reader);
    d->reader = NULL;
}

static bool load(dedup *d, fault *f) {
    int64_t last_key = 0, log_key = 0;
    if (!connect_reader(d, f) || !query_each(d->reads, SECRET, NULL, load_secret, d, f) ||
        !query_integer(d->reads, LAST_KEY, NULL, &last_key, f) ||
        !query_each(d->reads, ALL_SEALED, NULL, load_sealed, d, f))
        return false;
    d->garbage = last_key > 0;
    d->next_key = (last_key / KEYS_PER_GENERATION + 1) * KEYS_PER_GENERATION;
    for (size_t i = 0; i < d->sealed; i++) {
        generation *g = &d->generations.items[i];
        log_key = g->key + KEYS_PER_GENERATION;
        if (!query_each(d->reads, FILTER, Q_ARGS(Q_INT(g->key), Q_INT(log_key)), load_filter, g, f))
            return false;
    }
    limit_open_generation(d);
    return query_each(d->reads, LOG_AFTER, Q_ARGS(Q_INT(log_key)), load_log, d, f);
}

dedup *dedup_open(store *s, int64_t window_ms, fault *f) {
    dedup *d = NEW(dedup);
    d->store = s;
    d->reading = (ranked_lock)RANKED_LOCK(LOCK_READER);
    d->window_ms = window_ms;
    d->writes = query_open(store_db(s), writes, COUNT_OF(writes));
    if (!load(d, f)) {
        dedup_close(d);
        return NULL;
    }
    close_reader(d);
    return d;
}

void dedup_close(dedup *d) {
    if (!d)
        return;
    while (d->generations.count)
        drop_oldest(d);
    free(d->generations.items);
    close_reader(d);
    query_close(d->writes);
    buffer_free(&d->scratch);
    buffer_free(&d->plan.bucket);
    free(d->plan.rows.items);
    free(d->plan.entries.items);
    free(d);
}

dedup_key dedup_prepare(dedup *d, bytes scope, bytes id) {
    d->scratch.len = 0;
    buffer_append(&d->scratch, (bytes){(const char *)&scope.len, sizeof scope.len});
    buffer_append(&d->scratch, scope);
    buffer_append(&d->scratch, id);
    XXH128_hash_t hash =
        XXH3_128bits_withSecret(d->scratch.ptr, d->scratch.len, d->secret, sizeof d->secret);
    dedup_entry e = {.stamp = STAMP_EMPTY};
    memcpy(e.hash, &hash, sizeof e.hash);
    const generation *all = d->generations.items;
    for (size_t i = d->generations.count; i-- > 0;)
        __builtin_prefetch(i < d->sealed
                               ? (void *)dedup_filter_block(&all[i].filter, &e)
                               : &all[i].set.slots[dedup_part(&e, all[i].set.slot_count)]);
    return (dedup_key){.entry = e};
}

static bool search_bucket(sqlite3_stmt *row, void *user) {
    dedup_entry *wanted = user;
    bytes entries = query_bytes(row, 0);
    for (dedup_entry e; next_entry(&entries, &e);)
        if (memcmp(e.hash, wanted->hash, sizeof e.hash) == 0)
            wanted->stamp = e.stamp;
    return false;
}

bool dedup_needs_read(const dedup *d, dedup_key *key) {
    if (!d->sealed)
        return false;
    dedup_block bits = dedup_block_of(&key->entry);
    for (const generation *g = d->generations.items; g < d->generations.items + d->sealed; g++) {
        if (g->key < key->searched_to)
            continue;
        if (dedup_block_has(dedup_filter_block(&g->filter, &key->entry), &bits)) {
            key->bucket = g->key + (int64_t)dedup_part(&key->entry, g->buckets);
            key->started_ms = g->started_ms;
            return true;
        }
        key->searched_to = g->key + 1;
    }
    return false;
}

bool dedup_read(dedup *d, dedup_key *key, fault *f) {
    if (!key->bucket)
        return true;
    dedup_entry wanted = key->entry;
    lock_take(&d->reading);
    bool read = connect_reader(d, f) &&
                query_each(d->reads, BUCKET, Q_ARGS(Q_INT(key->bucket)), search_bucket, &wanted, f);
    lock_drop(&d->reading);
    if (!read)
        return false;
    if (wanted.stamp >= STAMP_START)
        key->found_ms = key->started_ms + wanted.stamp - STAMP_START;
    key->searched_to = key->bucket + 1;
    key->bucket = 0;
    return true;
}

bool dedup_seen(const dedup *d, const dedup_key *key, int64_t now_ms) {
    assert(!d->sealed || key->searched_to > d->generations.items[d->sealed - 1].key);
    for (size_t i = d->generations.count; i-- > d->sealed;) {
        const generation *g = &d->generations.items[i];
        uint32_t stamp = dedup_set_find(&g->set, &key->entry);
        if (stamp >= STAMP_START)
            return now_ms - time_of(g, stamp) < d->window_ms;
    }
    return key->found_ms && now_ms - key->found_ms < d->window_ms;
}

static generation *generation_for_new_id(dedup *d, int64_t now_ms) {
    generation *g = open_generation(d);
    if (g && g->set.count < d->open_limit && now_ms - g->started_ms < INT32_MAX &&
        now_ms - g->started_ms <= d->window_ms / GENERATIONS_PER_WINDOW)
        return g;
    bool filled = g && g->set.count >= d->open_limit;
    limit_open_generation(d);
    g = add_generation(d, d->next_key, now_ms);
    d->next_key += KEYS_PER_GENERATION;
    dedup_set_reserve(&g->set, filled ? d->open_limit : 0);
    return g;
}

void dedup_remember(dedup *d, const dedup_key *key, int64_t now_ms) {
    dedup_entry id = key->entry;
    generation *g = generation_for_new_id(d, now_ms);
    id.stamp = STAMP_START + (uint32_t)(now_ms > g->started_ms ? now_ms - g->started_ms : 0);
    put(g, &id);
    ARRAY_PUSH(g->uncommitted, id);
}

static bool oldest_is_expired(const dedup *d, int64_t now_ms) {
    const generation *g = d->generations.items;
    return d->generations.count && !g->uncommitted.count && now_ms - g->newest_ms >= d->window_ms;
}

static generation *due_for_sealing(const dedup *d, int64_t now_ms) {
    if (d->sealed + 1 >= d->generations.count || now_ms < d->sealing_resumes_ms)
        return NULL;
    generation *g = &d->generations.items[d->sealed];
    return g->uncommitted.count ? NULL : g;
}

bool dedup_dirty(const dedup *d, int64_t now_ms) {
    for (size_t i = d->sealed; i < d->generations.count; i++)
        if (d->generations.items[i].uncommitted.count)
            return true;
    return d->garbage || oldest_is_expired(d, now_ms) || due_for_sealing(d, now_ms);
}

static void plan_log(dedup_writes *p, generation *g) {
    for (; g->written < g->uncommitted.count; g->written++) {
        if (g->written % IDS_PER_LOG_ROW == 0)
            ARRAY_PUSH(p->rows,
                       (log_row){g->key + g->log_rows++, g->started_ms, p->entries.count, 0});
        ARRAY_PUSH(p->entries, g->uncommitted.items[g->written]);
        p->rows.items[p->rows.count - 1].count++;
    }
}

static int64_t key_from(const dedup *d, size_t index) {
    return index < d->generations.count ? d->generations.items[index].key : d->next_key;
}

// This is the one place where a generation becomes sealed.
void dedup_plan(dedup *d, int64_t now_ms) {
    dedup_writes *p = &d->plan;
    generation *full = due_for_sealing(d, now_ms);
    if (full && full->buckets && full->buckets_written == full->buckets) {
        free_set(full);
        d->sealed++;
        d->garbage = true;
    }
    while (oldest_is_expired(d, now_ms))
        drop_oldest(d);
    for (size_t i = d->sealed; i < d->generations.count; i++)
        plan_log(p, &d->generations.items[i]);
    full = due_for_sealing(d, now_ms);
    if (full && !full->buckets)
        make_filter(full, full->set.count / IDS_PER_BUCKET + 1);
    if (full)
        p->sealing = *full;
    p->sweeping = d->garbage;
    p->first_key = key_from(d, 0);
    p->first_unsealed_key = key_from(d, d->sealed);
    p->made_ms = now_ms;
}

static bool write_bucket(dedup *d, generation *g, size_t bucket, fault *f) {
    d->plan.bucket.len = 0;
    dedup_set_collect(&g->set, bucket, g->buckets, &d->plan.bucket);
    bytes entries = buffer_bytes(&d->plan.bucket), rest = entries;
    for (dedup_entry e; next_entry(&rest, &e);) {
        dedup_block bits = dedup_block_of(&e);
        dedup_block_add(dedup_filter_block(&g->filter, &e), &bits);
    }
    return query_run(d->writes, PUT_BUCKET, Q_ARGS(Q_INT(g->key + bucket), Q_BLOB(entries)), f);
}

static bool write_slice(dedup *d, generation *g, fault *f) {
    size_t first = g->buckets_written;
    while (g->buckets_written < g->buckets && g->buckets_written < first + BUCKETS_PER_SLICE)
        if (!write_bucket(d, g, g->buckets_written++, f))
            return false;
    bytes blocks = {(const char *)&g->filter.blocks[first * BLOCKS_PER_BUCKET],
                    (g->buckets_written - first) * BLOCKS_PER_BUCKET * sizeof(dedup_block)};
    return query_run(d->writes, PUT_FILTER, Q_ARGS(Q_INT(g->key + first), Q_BLOB(blocks)), f) &&
           (g->buckets_written < g->buckets ||
            query_run(
                d->writes, SEAL,
                Q_ARGS(Q_INT(g->key), Q_INT(g->started_ms), Q_INT(g->newest_ms), Q_INT(g->buckets)),
                f));
}

// Sealing and sweeping each keep ahead of the new ids, however large the commits are.
static bool seal_some(dedup *d, generation *g, fault *f) {
    size_t goal = g->buckets_written + d->plan.entries.count * 2 / IDS_PER_BUCKET;
    while (g->buckets_written < g->buckets && g->buckets_written <= goal)
        if (!write_slice(d, g, f))
            return false;
    return true;
}

static bool sweep_some(dedup *d, fault *f) {
    dedup_writes *p = &d->plan;
    int64_t rows = SWEEP_ROWS + (int64_t)p->entries.count * 2 / IDS_PER_BUCKET;
    p->swept = true;
    for (int sweep = SWEEP_SEALED; sweep <= SWEEP_LOG; sweep++) {
        int64_t below = sweep == SWEEP_LOG ? p->first_unsealed_key : p->first_key;
        if (!query_run(d->writes, sweep, Q_ARGS(Q_INT(below), Q_INT(rows)), f))
            return false;
        if (sqlite3_changes(store_db(d->store)) >= rows)
            p->swept = false;
    }
    return true;
}

bool dedup_write(dedup *d, fault *f) {
    dedup_writes *p = &d->plan;
    for (const log_row *row = p->rows.items; row < p->rows.items + p->rows.count; row++) {
        bytes entries = {(const char *)&p->entries.items[row->start],
                         row->count * sizeof(dedup_entry)};
        if (!query_run(d->writes, LOG,
                       Q_ARGS(Q_INT(row->key), Q_INT(row->started_ms), Q_BLOB(entries)), f))
            return false;
    }
    return (!p->sweeping || sweep_some(d, f)) && seal_some(d, &p->sealing, f);
}

static void clear_plan(dedup_writes *p) {
    p->rows.count = p->entries.count = p->sealing.buckets = p->sealing.buckets_written = 0;
    p->sweeping = p->swept = false;
}

void dedup_committed(dedup *d) {
    d->garbage = d->garbage && !d->plan.swept;
    if (d->plan.sealing.buckets)
        d->generations.items[d->sealed].buckets_written = d->plan.sealing.buckets_written;
    for (size_t i = d->sealed; i < d->generations.count; i++) {
        generation *g = &d->generations.items[i];
        g->uncommitted.count -= g->written;
        if (g->written)
            memmove(g->uncommitted.items, g->uncommitted.items + g->written,
                    g->uncommitted.count * sizeof(dedup_entry));
        g->written = 0;
    }
    clear_plan(&d->plan);
}

void dedup_abandon(dedup *d) {
    if (d->plan.sealing.buckets)
        d->sealing_resumes_ms = d->plan.made_ms + SEALING_PAUSE_MS;
    for (size_t i = d->sealed; i < d->generations.count; i++) {
        generation *g = &d->generations.items[i];
        while (g->uncommitted.count) {
            dedup_entry *e = &g->uncommitted.items[--g->uncommitted.count];
            e->stamp = STAMP_FORGOTTEN;
            dedup_set_put(&g->set, e);
        }
        g->written = 0;
    }
    clear_plan(&d->plan);
}
