// One short transaction on the broker's tables, at READ COMMITTED, on a connection that is borrowed
// for it. So any number of links share a few connections, and none needs a session of its own.
#pragma once

#include "postgres/server.h"

// Returns a connection with the schema in place and the transaction begun. `stop` is optional, and
// only ends a wait for the connection, so that what has been started is seen through.
pg_connection *pg_visit_begin(pg_server *s, const atomic_bool *stop, pg_error *e);
// Commits, and gives the connection back whatever the result.
bool pg_visit_end(pg_connection *c, pg_error *e);
// A visit of one statement. Returns NULL on failure.
pg_rows *pg_visit(pg_server *s, const atomic_bool *stop, const char *sql, pg_values values,
                  fault *f);
