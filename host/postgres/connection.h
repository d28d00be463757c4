// A connection to PostgreSQL, as a pipeline: statements are queued without waiting, and pg_await
// collects their outcomes. One thread uses it at a time. No wait outlasts `stop` or `patience_ms`.
//
// Statements are prepared once on a direct connection. Behind a pooler they are parsed each time,
// and nothing is left in the session. Our own have $1, $2 and so on.
#pragma once

#include "postgres/error.h"
#include "postgres/value.h"

#include <stdatomic.h>

#define PG_PATIENCE_MS 30000
#define PG_ENDLESS_PATIENCE 0

typedef struct pg_server pg_server;

// server.h opens and closes these. Its holder may set the first three fields at any time.
typedef struct {
    // Optional. Once this is true, a wait cancels what is running, and the connection is lost.
    const atomic_bool *stop;
    // How long the server may stay silent before the connection counts as lost.
    int64_t patience_ms;
    uint64_t tag; // comes back in the error of any statement that is queued from now on
    pg_server *server;
    uint64_t generation; // the server's, when this was opened
    bool pooled;         // a pooler is in between, so a session lasts for one transaction
    bool lingers;        // since pg_begin, a listener has left settings, locks or cursors in the
                         // transaction
    unsigned savepoints; // how many listeners' statements have taken since pg_begin
} pg_connection;

typedef enum { PG_SERIALIZABLE, PG_REPEATABLE_READ, PG_READ_COMMITTED, PG_READ_ONLY } pg_isolation;

// These only queue. Nothing that follows a failure takes effect until pg_await has reported it,
// provided that there is no pg_flush in between or that a transaction is open.

// BEGIN, and whatever settings the transaction needs on this server. It takes no snapshot.
void pg_begin(pg_connection *c, pg_isolation isolation);
void pg_send(pg_connection *c, const char *sql, pg_values values);
// `*rows` is NULL until the statement has succeeded, and then the caller's to free, even if
// pg_await fails. It must stay in place until pg_await or pg_rollback returns.
void pg_ask(pg_connection *c, const char *sql, pg_values values, pg_rows **rows);
// Has the server run and answer all that is queued, without waiting for it.
void pg_flush(pg_connection *c);

// Waits for all that is queued, and gives the first failure, which leaves an open transaction
// aborted. Statements that were queued outside a transaction commit together.
bool pg_await(pg_connection *c, pg_error *e);
// pg_ask and pg_await. Returns NULL on failure.
pg_rows *pg_query(pg_connection *c, const char *sql, pg_values values, pg_error *e);
// pg_send and pg_await.
bool pg_execute(pg_connection *c, const char *sql, pg_values values, pg_error *e);
// Waits for what is queued, and then runs any number of statements that have no parameters.
bool pg_script(pg_connection *c, const char *sql, pg_error *e);
// Queues COMMIT and waits. Fails if the transaction was aborted. Afterwards none is open.
bool pg_commit(pg_connection *c, pg_error *e);
// Forgets any failure, and ends any transaction. If that fails, the connection is lost.
void pg_rollback(pg_connection *c);

// The failure that pg_await will give, if it has arrived already. It does not wait.
const pg_error *pg_failure(const pg_connection *c);
// Whether any statement has yet to be answered.
bool pg_busy(const pg_connection *c);
// Whether the connection is of no more use. Every wait on it then fails at once.
bool pg_lost(const pg_connection *c);
// After pg_begin: whether the transaction is still open, and not known to be aborted.
bool pg_in_transaction(const pg_connection *c);
