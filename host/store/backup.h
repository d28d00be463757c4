// Copies of a database that a host may be using. They only read it, on a connection of their own.
#pragma once

#include "base/fault.h"

#include <sqlite3.h>
#include <stdint.h>

// Writes one committed state to a new, synced file. `target` appears whole or not at all, and is
// never overwritten. A process writes one at a time.
bool backup_write(const char *source, const char *target, uint64_t *size_bytes, fault *f);
// Gives a synced file its name for good, unless that is taken. The caller then unlinks `partial`.
bool backup_publish(const char *partial, const char *target, fault *f);
// A database in memory on which migrations can be tried. It has the tables of `source` with the
// first rows of each, or a new file's tables if `source` is NULL or absent. The caller closes it.
sqlite3 *backup_sample(const char *source, fault *f);
