#include "broker/footprint.h"

#include "base/clock.h"
#include "broker/state.h"
#include "store/query.h"

#include <inttypes.h>
#include <sys/param.h>

#define LARGE_BYTES ((uint64_t)1 << 20)
// The most that the writer's cache can hold back from the WAL.
#define UNWRITTEN_BYTES ((uint64_t)8 << 20)
#define WARY_FOR_NS (10000 * NS_PER_MS)

// As the connection sees it, or 0 if that cannot be read.
static int64_t file_bytes(sqlite3 *db) {
    static const char *const size[] = {
        "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"};
    int64_t bytes = 0;
    query_set *queries = query_open(db, size, 1);
    query_integer(queries, 0, NULL, &bytes, &(fault){0});
    query_close(queries);
    return bytes;
}

static uint64_t growth_bytes(broker *b, int64_t from_bytes) {
    return from_bytes ? (uint64_t)MAX(0, file_bytes(store_db(b->store)) - from_bytes) : 0;
}

static uint64_t written_bytes(const footprint *since) {
    return vfs_tally().written_bytes - since->io.written_bytes;
}

// Work that stays in the cache writes nothing until its commit, and measuring it takes a query.
footprint footprint_begin(broker *b) {
    int64_t full_ns = b->found_full_ns;
    bool wary = full_ns && clock_monotonic_ns() - full_ns < WARY_FOR_NS;
    return (footprint){vfs_tally(), wary ? file_bytes(store_db(b->store)) : 0, !b->disk_low};
}

bool footprint_write_failed(const footprint *since) {
    return vfs_tally().failed_writes != since->io.failed_writes;
}

static bool too_large(fault_code code, uint64_t bytes, fault *f) {
    return fault_set(f, code,
                     "it needs more than the %" PRIu64 " MiB that are free on the database's disk",
                     bytes >> 20);
}

void footprint_blame(const footprint *since, fault *cause) {
    if (since->had_room && written_bytes(since) >= LARGE_BYTES)
        too_large(FAULT_TOO_LARGE, written_bytes(since), cause);
}

bool footprint_fits(broker *b, const footprint *since, size_t message_bytes, fault *f) {
    uint64_t written = since ? written_bytes(since) : 0;
    if (written + message_bytes + (since ? growth_bytes(b, since->file_bytes) : 0) < LARGE_BYTES)
        return true;
    sqlite3 *reader = ledger_reader(b->ledger);
    uint64_t growth = since ? growth_bytes(b, file_bytes(reader)) : 0;
    uint64_t needed = growth + MIN(growth, UNWRITTEN_BYTES) + message_bytes;
    uint64_t room = store_room(b->store, NULL);
    // Messages can go into the file's free pages, but pass through the WAL first.
    if (room >= needed && store_room(b->store, reader) >= needed + message_bytes)
        return true;
    bool full_anyway = (since ? !since->had_room : b->disk_low) || room + written < LARGE_BYTES;
    return full_anyway || too_large(FAULT_NO_SPACE, room + written, f);
}
