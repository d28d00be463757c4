// A listener's own SQL on PostgreSQL: its placeholders, the fence around it, and its values.
#pragma once

#include "postgres/server.h"
#include "transaction/statement.h"

// Runs a statement in the connection's open transaction. A failure fills in both `s->error` and
// `e`. Afterwards pg_in_transaction says whether the transaction has outlived it, as it does if the
// statement was refused before it was sent, or was `catchable` and so had a savepoint.
//
// SHAPE_NOTHING only queues. So the failure may be that of an earlier statement, which `e->tag`
// tells apart if it was another handler's.
bool pg_listener_run(pg_connection *c, statement *s, pg_error *e);
// Call this when the statement ends, in case a callback has jumped out of it.
void pg_listener_end(pg_connection *c);
// Runs a statement in a read-only transaction of its own, on a connection that has none open.
// Follow it with pg_listener_end and pg_release.
bool pg_listener_peek(pg_connection *c, statement *s, pg_error *e);
// The failure as a listener sees it.
statement_error pg_listener_error(const pg_error *e);

// The same, a row at a time. Set `connection`, and zero the rest.
typedef struct {
    pg_connection *connection;
    struct prepared *statement;
    uint64_t given;
} pg_listener_rows;

// These fail with `s->error` filled in. The second returns false at the end too, and then leaves
// that alone. Before the end, pg_listener_end closes the connection.
bool pg_listener_begin_rows(pg_listener_rows *rows, statement *s);
bool pg_listener_next_row(pg_listener_rows *rows, statement *s);
