// The SQLite VFS of the connections that write or checkpoint. It lies over the default one, and:
//
// - keeps checkpoints apart from restarts of the WAL (wal_lock.h);
// - joins a commit's frames into large writes (wal_buffer.h);
// - gives back the disk space of frames that were written and then rolled back;
// - counts what each thread writes.
#pragma once

#include "store/wal_pin.h"

#include <sqlite3.h>
#include <stdbool.h>

// One connection's database file. It lasts as long as the connection.
typedef struct vfs_file vfs_file;

// Temporary files and statement journals count too.
typedef struct {
    uint64_t written_bytes, failed_writes;
} io_tally;

// This thread's, since it began.
io_tally vfs_tally(void);

// Registers the VFS on first use.
const char *vfs_name(void);
vfs_file *vfs_file_of(sqlite3 *db);

// These three are for the thread that uses the connection, once that has read in WAL mode.

// Makes this the connection that may restart the WAL.
void vfs_set_pin(vfs_file *database, wal_pin *pin);
// Call it around each COMMIT.
void vfs_set_committing(vfs_file *database, bool committing);
// A copy of the shared index. Another program's commit can tear it, so it serves as a guide only.
wal_index vfs_index(vfs_file *database);

// Whether the open transaction has outgrown the cache, and takes room that it may give back: in the
// WAL, or in temporary files. Any thread may ask.
bool vfs_spilling(void);
