// The database file and its one writer. The store is a locked module, not a thread: whoever holds
// the writer may use its connection.
#pragma once

#include "base/fault.h"
#include "base/histogram.h"
#include "store/sql.h"

#include <stdint.h>

typedef struct store store;

// Creates the file if need be. Refuses, untouched, a file of a newer or foreign format, and one
// that another host has open.
store *store_open(const char *path, fault *f);
void store_close(store *s);
const char *store_path(const store *s);
// Another connection, which reads committed data without the writer. The caller closes it.
sqlite3 *store_connect(store *s, fault *f);

// Threads get the writer in the order they ask for it.
void store_acquire(store *s);
// Takes the writer only if it is free and the group's transaction is open. It never waits, so any
// lock may be held.
bool store_borrow(store *s);
void store_release(store *s);

// Everything from here to store_rollback needs the writer.

sqlite3 *store_db(store *s);
// The fence for listeners' statements on the writer's connection.
sql *store_sql(store *s);
// Opens the group's transaction unless it is open, waiting out other programs' writes. Fails if it
// has been lost.
bool store_begin(store *s, fault *f);
// Whether SQLite has rolled back the group's transaction by itself. Follow with store_rollback.
bool store_lost(store *s);
bool store_in_transaction(store *s);
bool store_savepoint(store *s, fault *f);
// Ends the savepoint, keeping or undoing its work.
bool store_savepoint_end(store *s, bool keep, fault *f);
// The only commit that the connection allows. On failure nothing was committed; where that is
// unknown, the call restarts the host instead of returning.
bool store_commit(store *s, fault *f);
void store_rollback(store *s);

// Makes a waiting or later store_begin give up on other programs' locks, for shutdown.
void store_stop_waiting(store *s);
// The bytes that the file could still take: free disk space and, given a reader, its free pages.
uint64_t store_room(store *s, sqlite3 *reader);

typedef struct {
    uint64_t file_bytes, wal_bytes;
    histogram commit_time, writer_wait;
} store_status;

void store_read_status(store *s, store_status *out);
