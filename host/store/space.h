// The disk space that the database takes and has left. Any thread may ask.
#pragma once

#include "store/guard.h"

#include <sqlite3.h>
#include <stdint.h>

uint64_t space_used(const guard *g, guarded_file file);
// Free disk space, less what the file needs to grow to `committed_bytes` when the WAL is copied
// into it. Given a reader, the file's free pages count too.
uint64_t space_left(const guard *g, uint64_t committed_bytes, sqlite3 *reader);
// The size of the database as the connection sees it, or 0 if that cannot be read.
int64_t space_file_bytes(sqlite3 *db);
// Says what has kept the WAL from being emptied. `failure` is the last checkpoint's, or NULL.
void space_explain_wal(const guard *g, int64_t held_ns, const char *failure, fault *why);

// What the database's name gains for the copy that compacting makes.
#define COPY_SUFFIX "-compact"
// A host that is killed leaves that behind.
void space_delete_copy(const char *database);
