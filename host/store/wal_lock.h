// Closes a race that SQLite has before 3.51.3, in the host and in other programs. A checkpoint
// reads the WAL's length, a commit restarts the WAL, and the checkpoint then records that old
// length as copied. The commits that fill the new WAL up to there are never copied, and are lost.
//
//   checkpoint   restart      what the host does
//   anybody's    the host's   restarts only while it holds the checkpoint lock, or else appends
//   anybody's    another's    prevents that restart (wal_pin.h)
//
// The pin is not there before the host starts, nor while it lets a restart through. So also:
//
//   the host's   another's    copies nothing if the salt has changed since it took that lock
//   another's    another's    before it writes to a WAL that it did not restart, waits for the
//                             checkpoint lock, and sets the count of copied frames back to 0
//
// A checkpoint on closing needs the database to itself, which the guard's locks deny to others.
#pragma once

#include "store/wal_pin.h"

#include <sqlite3.h>
#include <stdbool.h>

// One connection's state. Zero-initialise it.
typedef struct {
    wal_pin *pin; // the writer's alone
    bool checkpointing, trusts_a_wal;
    uint64_t checkpoint_salt, trusted_salt;
} wal_locks;

// Stands in for the xShmLock of `database`.
int wal_lock(wal_locks *l, sqlite3_file *database, int first, int count, int flags);
// The shared memory itself, which other programs change at any time. NULL until it exists.
wal_index *wal_lock_index(sqlite3_file *database);
