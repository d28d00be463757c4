// The host's own descriptors of the database's files, and the locks on them that SQLite does not
// take: they keep a second host out, keep SQLite's own locks from being dropped, and tell whether
// another program has the database open.
#pragma once

#include "base/fault.h"
#include "store/wal_index.h"

#include <sys/types.h>

typedef enum { FILE_DATABASE, FILE_WAL, FILE_INDEX, FILE_LOCK, FILE_COUNT } guarded_file;

// Zero-initialise it. A file is open if it has a path.
typedef struct {
    char *paths[FILE_COUNT];
    int fds[FILE_COUNT];
} guard;

// Fails if another host has this database. `path` has its symlinks resolved.
bool guard_claim(guard *g, const char *path, fault *f);
// Call once the database is in WAL mode. Closing any descriptor of a file drops the process's POSIX
// locks on it, after which another program would think itself alone and delete the WAL. These locks
// belong to descriptors of their own, so they stay.
bool guard_hold(guard *g, fault *f);
// Makes and locks the -lock file again if it has gone. Returns whether it did.
bool guard_renew_lock(guard *g);
bool guard_shared_with_others(const guard *g);
// The process id of another program that has one of these locks of the WAL; 0 if there is none,
// and -1 if its id cannot be seen from here.
pid_t guard_find_holder(const guard *g, int first, int count);
// It is not read through memory, so a truncated file raises no signal, and gives zeros.
wal_index guard_read_index(const guard *g);
// While it is frozen, nobody can checkpoint or restart the WAL.
bool guard_freeze(const guard *g, bool frozen);
// Lets the last connection take the exclusive lock that it needs to fold the WAL away.
void guard_let_go(guard *g);
// Call after closing every connection.
void guard_close(guard *g);
