// A connection to PostgreSQL, as a pipeline: statements are queued without waiting, and pg_await
// collects their outcomes. One thread uses it at a time. No wait outlasts `stop` or `patience_ms`.
//
// Statements are prepared once on a direct connection. Behind a pooler they are parsed each time,
// and nothing is left in the session. Our own have $1, $2 and so on.
#pragma once

#include "postgres/answers.h"
#include "postgres/value.h"

// These only queue. Nothing that follows a failure takes effect until pg_await has reported it,
// provided that there is no pg_flush in between or that a transaction is open.

// BEGIN, and whatever settings the transaction needs on this server. It takes no snapshot.
void pg_begin(pg_connection *c, pg_isolation isolation);
void pg_send(pg_connection *c, const char *sql, pg_values values);
// `*rows` is NULL until the statement has succeeded, and then the caller's to free, even if
// pg_await fails. It must stay in place until pg_await or pg_rollback returns.
void pg_ask(pg_connection *c, const char *sql, pg_values values, pg_rows **rows);

// pg_ask and pg_await. Returns NULL on failure.
pg_rows *pg_query(pg_connection *c, const char *sql, pg_values values, pg_error *e);
// pg_send and pg_await.
bool pg_execute(pg_connection *c, const char *sql, pg_values values, pg_error *e);
// Queues COMMIT and waits. Fails if the transaction was aborted. Afterwards none is open.
bool pg_commit(pg_connection *c, pg_error *e);
// Forgets any failure, and ends any transaction. If that fails, the connection is lost.
void pg_rollback(pg_connection *c);

// After pg_begin: whether the transaction is still open, and not known to be aborted.
bool pg_in_transaction(const pg_connection *c);
