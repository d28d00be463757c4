// Listeners' SQL on one connection: a cache of statements, a fence around what they may do, and a
// way to stop them. The host's own statements on the same connection pass the fence.
#pragma once

#include "base/bytes.h"
#include "store/sql_error.h"

#include <sqlite3.h>
#include <stdatomic.h>
#include <stdint.h>

typedef struct sql sql;

// Follows a migration, statement by statement.
typedef struct {
    void *user;
    // Takes an authorizer's arguments, for what the statement and its triggers may do.
    void (*may)(void *user, int action, const char *first, const char *second,
                const char *database);
    void (*starts)(void *user);
    void (*ended)(void *user); // it may use the connection
} sql_observer;

// The connection stays the caller's. Detach before closing it.
sql *sql_attach(sqlite3 *db);
void sql_detach(sql *s);
sqlite3 *sql_db(sql *s);
// What each later statement may allocate, beyond the caches of the connection. At first, no limit.
void sql_limit_memory(sql *s, size_t limit_bytes);
// The one statement in `text`, ready for binding, or NULL. One is in use at a time, until
// sql_finish. It is interrupted once `*stop` is true; `stop` may be NULL. Outside a transaction,
// as on a connection for peeking, a statement that writes is refused.
sqlite3_stmt *sql_start(sql *s, bytes text, const atomic_bool *stop, sql_error *error);
// SQLITE_ROW, SQLITE_DONE, or an error's code.
int sql_step(sql *s, sql_error *error);
// Resets the statement in use, if there is one.
void sql_finish(sql *s);
// Interrupts every statement, the host's too, past this time on the monotonic clock. 0 ends that.
void sql_set_deadline(sql *s, int64_t deadline_ns);
// Runs a migration's statements, which may change the schema.
bool sql_migrate(sql *s, bytes text, const sql_observer *observer, sql_error *error);
// "CONSTRAINT_UNIQUE" for SQLITE_CONSTRAINT_UNIQUE, and so on.
const char *sql_code_name(int code);
