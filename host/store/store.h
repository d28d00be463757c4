// The database file and its one writer. The store is a locked module, not a thread: whoever holds
// the writer may use its connection.
#pragma once

#include "base/fault.h"
#include "base/histogram.h"
#include "store/peek_pool.h"
#include "store/read_gate.h"
#include "store/sql.h"
#include "store/step_table.h"
#include "store/timer_table.h"
#include "store/writer.h"

#include <stdint.h>

typedef struct store store;

// Creates the file if need be. Refuses, untouched, a file of a newer or foreign format, and one
// that another host has open.
store *store_open(const char *path, fault *f);
void store_close(store *s);
const char *store_path(const store *s);
// Another connection, which reads committed data without the writer. The caller closes it.
sqlite3 *store_connect(store *s, fault *f);
peek_pool *store_peeks(store *s);
// Reads that may be slow pass through it, so that together they cannot make the WAL grow for ever.
read_gate *store_gate(store *s);
// Whether the WAL is too long, so that a read which can end early should.
bool store_wal_awaits_readers(store *s);
// Fails if the database's files have been deleted, renamed, replaced or truncated. The store has
// then halted: it commits nothing more. Each commit checks too, at the cost of a few system calls.
bool store_check_files(store *s, fault *f);

writer *store_writer(store *s);
// Takes the writer for the host's own work, ahead of handlers.
void store_acquire(store *s);
// Takes the writer only if it is free and the group's transaction is open. It never waits, so any
// lock may be held.
bool store_borrow(store *s);
void store_release(store *s);

// Everything from here to store_rollback needs the writer.

sqlite3 *store_db(store *s);
// The fence for listeners' statements on the writer's connection.
sql *store_sql(store *s);
// The keys of ctx:once.
struct once *store_once(store *s);
timer_table *store_timers(store *s);
step_table *store_steps(store *s);
// Opens the group's transaction unless it is open, waiting out other programs' writes. Fails if it
// has been lost.
bool store_begin(store *s, fault *f);
// Whether SQLite has rolled back the group's transaction by itself. Follow with store_rollback.
bool store_lost(store *s);
bool store_in_transaction(store *s);
bool store_savepoint(store *s, fault *f);
// Ends the savepoint, keeping or undoing its work.
bool store_savepoint_end(store *s, bool keep, fault *f);
// Learns how the open transaction ends, for a thread that lets go of the writer meanwhile. It must
// last until `ended`, and is read with the writer.
typedef struct commit_watch {
    bool ended, committed;
    struct commit_watch *next;
} commit_watch;

void store_watch_commit(store *s, commit_watch *w);
// The only commit that the connection allows. On failure nothing was committed; where that is
// unknown, the call restarts the host instead of returning.
bool store_commit(store *s, fault *f);
// With no transaction open, commits the pages of `copy` in place of all of the database's, if
// `is_current` agrees once nobody else can write. It fails as store_commit does.
bool store_replace(store *s, sqlite3 *copy, bool (*is_current)(void *user, fault *f), void *user,
                   fault *f);
void store_rollback(store *s);

// Makes a waiting or later store_begin give up on other programs' locks, for shutdown.
void store_stop_waiting(store *s);
bool store_stopping(store *s);
// The bytes that the file could still take: see space_left.
uint64_t store_room(store *s, sqlite3 *reader);
// For one thread to call a few times a second, holding no lock. It empties a WAL that is too long
// or that takes up the `missing_bytes` of the disk's reserve, and saves the data of a halted store.
// Returns whether to call again soon.
bool store_tend(store *s, uint64_t missing_bytes);

typedef struct {
    uint64_t file_bytes, wal_bytes;
    histogram commit_time, writer_wait;
    int64_t tally[TALLY_KINDS];
    // Why the store has halted, and what keeps the WAL growing. Each is left alone otherwise.
    fault halt, held_wal;
} store_status;

void store_read_status(store *s, store_status *out);
