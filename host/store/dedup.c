// Random ids in a B-tree would dirty a page each, so they are kept in generations that are only
// ever appended to, and are dropped whole once they are out of the window:
//
//   open     an exact set in memory. Each commit appends its new ids to moonbean_dedup_log.
//   sealing  full or old. A slice at a time, it is copied in hash order to moonbean_dedup_buckets.
//   sealed   only a Bloom filter is in memory, and a hit reads one bucket. Its log is swept away.
//
// A row's key is its generation's number and then its own, 32 bits each.
#include "store/dedup.h"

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

const char dedup_schema[] =
    "CREATE TABLE moonbean_dedup_secret (secret BLOB NOT NULL);"
    "INSERT INTO moonbean_dedup_secret VALUES (randomblob(192));"
    "CREATE TABLE moonbean_dedup_log (key INTEGER PRIMARY KEY, started_ms INTEGER, entries BLOB);"
    "CREATE TABLE moonbean_dedup_buckets (key INTEGER PRIMARY KEY, entries BLOB);"
    "CREATE TABLE moonbean_dedup_filters (key INTEGER PRIMARY KEY, blocks BLOB);"
    "CREATE TABLE moonbean_dedup_sealed (key INTEGER PRIMARY KEY, started_ms INTEGER,"
    " newest_ms INTEGER, buckets INTEGER);";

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
    size_t buckets, buckets_written, buckets_committed;
    dedup_filter filter;
} generation;

struct dedup {
    store *store;
    sqlite3 *reader; // open once there is a sealed generation to read
    query_set *reads, *writes;
    int64_t window_ms;
    char secret[192];
    ARRAY(generation) generations; // oldest first; the last is open, unless it is sealed
    size_t sealed;                 // how many of them
    int64_t next_key;
    size_t open_limit;
    bool garbage, garbage_swept; // there are rows to sweep; the open transaction has swept the last
    int64_t written_ms, sealing_resumes_ms;
    fault lookup_failure; // fails the commit, since an id may have been taken for new
    buffer scratch;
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
    free(d);
}

dedup_entry dedup_prepare(dedup *d, bytes scope, bytes id) {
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
    return e;
}

static bool search_bucket(sqlite3_stmt *row, void *user) {
    dedup_entry *wanted = user;
    bytes entries = query_bytes(row, 0);
    for (dedup_entry e; next_entry(&entries, &e);)
        if (memcmp(e.hash, wanted->hash, sizeof e.hash) == 0)
            wanted->stamp = e.stamp;
    return false;
}

static uint32_t find_sealed(dedup *d, const generation *g, dedup_entry wanted) {
    int64_t key = g->key + (int64_t)dedup_part(&wanted, g->buckets);
    if (connect_reader(d, &d->lookup_failure))
        query_each(d->reads, BUCKET, Q_ARGS(Q_INT(key)), search_bucket, &wanted,
                   &d->lookup_failure);
    return wanted.stamp;
}

bool dedup_seen(dedup *d, const dedup_entry *id, int64_t now_ms) {
    dedup_block bits = dedup_block_of(id);
    for (size_t i = d->generations.count; i-- > 0;) {
        const generation *g = &d->generations.items[i];
        uint32_t stamp = STAMP_EMPTY;
        if (i >= d->sealed)
            stamp = dedup_set_find(&g->set, id);
        else if (dedup_block_has(dedup_filter_block(&g->filter, id), &bits))
            stamp = find_sealed(d, g, *id);
        if (stamp >= STAMP_START)
            return now_ms - time_of(g, stamp) < d->window_ms;
    }
    return false;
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

void dedup_remember(dedup *d, dedup_entry id, int64_t now_ms) {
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
    return d->lookup_failure.code || d->garbage || oldest_is_expired(d, now_ms) ||
           due_for_sealing(d, now_ms);
}

static bool write_log(dedup *d, generation *g, fault *f) {
    while (g->written < g->uncommitted.count) {
        size_t left = g->uncommitted.count - g->written;
        size_t count = left < IDS_PER_LOG_ROW ? left : IDS_PER_LOG_ROW;
        bytes entries = {(const char *)&g->uncommitted.items[g->written],
                         count * sizeof(dedup_entry)};
        int64_t key = g->key + g->log_rows++;
        if (!query_run(d->writes, LOG, Q_ARGS(Q_INT(key), Q_INT(g->started_ms), Q_BLOB(entries)),
                       f))
            return false;
        g->written += count;
    }
    return true;
}

static bool write_bucket(dedup *d, generation *g, size_t bucket, fault *f) {
    d->scratch.len = 0;
    dedup_set_collect(&g->set, bucket, g->buckets, &d->scratch);
    bytes entries = buffer_bytes(&d->scratch), rest = entries;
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
static bool seal_some(dedup *d, generation *g, size_t new_ids, fault *f) {
    if (!g->buckets)
        make_filter(g, g->set.count / IDS_PER_BUCKET + 1);
    size_t goal = g->buckets_written + new_ids * 2 / IDS_PER_BUCKET;
    while (g->buckets_written < g->buckets && g->buckets_written <= goal)
        if (!write_slice(d, g, f))
            return false;
    return true;
}

static int64_t key_from(const dedup *d, size_t index) {
    return index < d->generations.count ? d->generations.items[index].key : d->next_key;
}

static bool sweep_some(dedup *d, size_t new_ids, fault *f) {
    int64_t rows = SWEEP_ROWS + (int64_t)new_ids * 2 / IDS_PER_BUCKET;
    d->garbage_swept = true;
    for (int sweep = SWEEP_SEALED; sweep <= SWEEP_LOG; sweep++) {
        int64_t below = key_from(d, sweep == SWEEP_LOG ? d->sealed : 0);
        if (!query_run(d->writes, sweep, Q_ARGS(Q_INT(below), Q_INT(rows)), f))
            return false;
        if (sqlite3_changes(store_db(d->store)) >= rows)
            d->garbage_swept = false;
    }
    return true;
}

bool dedup_write(dedup *d, int64_t now_ms, fault *f) {
    d->written_ms = now_ms;
    if (d->lookup_failure.code) {
        *f = d->lookup_failure;
        return false;
    }
    while (oldest_is_expired(d, now_ms))
        drop_oldest(d);
    size_t new_ids = 0;
    for (size_t i = d->sealed; i < d->generations.count; i++) {
        new_ids += d->generations.items[i].uncommitted.count;
        if (!write_log(d, &d->generations.items[i], f))
            return false;
    }
    generation *full = due_for_sealing(d, now_ms);
    return (!d->garbage || sweep_some(d, new_ids, f)) && (!full || seal_some(d, full, new_ids, f));
}

void dedup_committed(dedup *d) {
    d->garbage = d->garbage && !d->garbage_swept;
    d->garbage_swept = false;
    for (size_t i = d->sealed; i < d->generations.count; i++) {
        generation *g = &d->generations.items[i];
        g->uncommitted.count -= g->written;
        if (g->written)
            memmove(g->uncommitted.items, g->uncommitted.items + g->written,
                    g->uncommitted.count * sizeof(dedup_entry));
        g->written = 0;
        g->buckets_committed = g->buckets_written;
        if (g->buckets && g->buckets_committed == g->buckets) {
            free_set(g);
            d->sealed++;
            d->garbage = true;
        }
    }
}

void dedup_abandon(dedup *d) {
    d->garbage_swept = false;
    d->lookup_failure.code = FAULT_NONE;
    for (size_t i = d->sealed; i < d->generations.count; i++) {
        generation *g = &d->generations.items[i];
        while (g->uncommitted.count) {
            dedup_entry *e = &g->uncommitted.items[--g->uncommitted.count];
            e->stamp = STAMP_FORGOTTEN;
            dedup_set_put(&g->set, e);
        }
        g->written = 0;
        if (g->buckets_written != g->buckets_committed)
            d->sealing_resumes_ms = d->written_ms + SEALING_PAUSE_MS;
        g->buckets_written = g->buckets_committed;
    }
}
