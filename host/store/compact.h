// Gives the database file's free space back to the file system, while the host runs.
//
// VACUUM INTO writes a copy beside the file. Unlike a plain VACUUM it keeps every rowid. The copy's
// pages then replace the database's in one commit, so a kill or a full disk leaves either state,
// and both hold the same rows. The first copy is made without the writer. It serves if nothing is
// committed meanwhile, and otherwise it still tells whether a stall is worth it.
#pragma once

#include "store/store.h"

typedef struct {
    // Returns with the writer, and no transaction open.
    void (*take_writer)(void *user);
    void *user;
    // The results. The file keeps `pending_bytes` until a read transaction has ended.
    uint64_t before_bytes, after_bytes, pending_bytes;
    int64_t stalled_ns;
} compaction;

// It blocks. FAULT_NO_SPACE and FAULT_CONFLICT, like any failure, leave the data as it was.
bool compact_run(store *s, compaction *c, fault *f);
