// File locks that SQLite does not take: they keep a second host out, keep SQLite's own locks from
// being dropped, and tell whether another program has the database open.
#pragma once

#include "base/fault.h"

typedef struct {
    int host_fd, database_fd, index_fd;
} guard;

#define GUARD_NONE ((guard){-1, -1, -1})

// Fails if another host has this database. `path` has its symlinks resolved.
bool guard_claim(guard *g, const char *path, fault *f);
// Call once the database is in WAL mode. Closing any descriptor of a file drops the process's POSIX
// locks on it, after which another program would think itself alone and delete the WAL. These locks
// belong to descriptors of their own, so they stay.
bool guard_hold(guard *g, const char *path, fault *f);
bool guard_shared_with_others(const guard *g);
// Lets the last connection take the exclusive lock that it needs to fold the WAL away.
void guard_let_go(guard *g);
// Call after closing every connection.
void guard_close(guard *g);
