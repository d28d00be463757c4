// Waiting for a connection's answers. pipeline.c does this, and connection.h says what is queued.
#pragma once

#include "postgres/error.h"
#include "postgres/types.h"

// Has the server run and answer all that is queued, without waiting for it.
void pg_flush(pg_connection *c);
// Waits for all that is queued, and gives the first failure, which leaves an open transaction
// aborted. Statements that were queued outside a transaction commit together.
bool pg_await(pg_connection *c, pg_error *e);
// Waits for what is queued, and then runs any number of statements that have no parameters.
bool pg_script(pg_connection *c, const char *sql, pg_error *e);

// The failure that pg_await will give, if it has arrived already. It does not wait.
const pg_error *pg_failure(const pg_connection *c);
// Whether any statement has yet to be answered.
bool pg_busy(const pg_connection *c);
// Whether the connection is of no more use. Every wait on it then fails at once.
bool pg_lost(const pg_connection *c);
