// Keeps other programs' commits from restarting the WAL, so that they cannot race each other's
// checkpoints. The pin is a shared hold on the last reader's lock, with no read mark: checkpoints
// pass it, and a commit that meets it appends instead. Any thread may call these.
#pragma once

#include "base/lock.h"
#include "store/guard.h"

#include <stdatomic.h>

// Set `guard` and `lock`, and zero the rest.
typedef struct {
    const guard *guard;
    ranked_lock lock; // for changing `held`
    atomic_bool wanted, held;
    atomic_bool followed; // by Litestream, as of the last wal_pin_tend
} wal_pin;

// It fails while a reader has that lock, and wal_pin_tend then tries again.
void wal_pin_take(wal_pin *p);
// For the host's own restart.
void wal_pin_drop(wal_pin *p);
// Lets other programs' commits restart the WAL, until the next wal_pin_take.
void wal_pin_give_way(wal_pin *p);
// Lets another program's RESTART or TRUNCATE checkpoint through, if one is waiting. That holds the
// write lock meanwhile, so call this often. It sleeps only when there is one.
void wal_pin_tend(wal_pin *p);
