#include "transaction/sqlite/footprint.h"

#include "broker/broker.h"
#include "broker/work.h"
#include "store/space.h"
#include "store/store.h"

#include <sys/param.h>

// The most that the writer's cache can hold back from the WAL.
#define UNWRITTEN_BYTES ((uint64_t)8 << 20)

static int64_t file_bytes(broker *b) {
    return space_file_bytes(store_db(broker_store(b)));
}

static uint64_t growth_bytes(broker *b, int64_t from_bytes) {
    return from_bytes ? (uint64_t)MAX(0, file_bytes(b) - from_bytes) : 0;
}

static uint64_t written_bytes(const footprint *since) {
    return vfs_tally().written_bytes - since->io.written_bytes;
}

// Work that stays in the cache writes nothing until its commit, and measuring it takes a query.
footprint footprint_begin(broker *b) {
    return (footprint){vfs_tally(), work_disk_lately_full(b) ? file_bytes(b) : 0,
                       !work_disk_low(b)};
}

bool footprint_write_failed(const footprint *since) {
    return vfs_tally().failed_writes != since->io.failed_writes;
}

void footprint_blame(const footprint *since, fault *cause) {
    if (since->had_room && written_bytes(since) >= BROKER_LARGE_BYTES)
        broker_explain_no_room(FAULT_TOO_LARGE, written_bytes(since), cause);
}

bool footprint_fits(broker *b, const footprint *since, size_t message_bytes, fault *f) {
    if (!since)
        return broker_has_disk_for(b, 0, message_bytes, 0, f);
    uint64_t written = written_bytes(since);
    if (!since->had_room ||
        written + message_bytes + growth_bytes(b, since->file_bytes) < BROKER_LARGE_BYTES)
        return true;
    uint64_t growth = growth_bytes(b, work_committed_file_bytes(b));
    return broker_has_disk_for(b, growth + MIN(growth, UNWRITTEN_BYTES), message_bytes, written, f);
}
