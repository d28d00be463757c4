// The PostgreSQL servers that the configuration names, each with a pool of connections. A server
// lasts as long as the process, whatever becomes of its settings. Any thread may call these.
#pragma once

#include "postgres/connection.h"

typedef struct {
    unsigned open, in_use;
    bool reached;  // with these settings, at some time
    fault trouble; // why it cannot be reached, or FAULT_NONE
} pg_server_status;

// Never NULL. Until it is configured, connecting fails.
pg_server *pg_server_named(const char *name);
const char *pg_server_name(const pg_server *s);
// Copies the settings, or with NULL drops them. It connects to nothing. If they differ from the
// last, the generation changes, and connections from before are closed as they come back.
void pg_server_configure(pg_server *s, const pg_settings *settings);
// Has each connection prepare its statements afresh, once it is next taken from the pool.
void pg_server_forget_statements(pg_server *s);
// Never 0. What is known of the database holds only for as long as this stays the same.
uint64_t pg_server_generation(const pg_server *s);
unsigned pg_server_pool_size(pg_server *s);
pg_server_status pg_server_report(pg_server *s);
// For shutdown: after a few seconds, no wait for a silent server lasts more than a moment.
void pg_servers_stop_waiting(void);

// Takes a connection from the pool, waiting for one or opening one. `stop` is optional, and becomes
// the connection's. The failure is PG_LOST, and names the server; it is logged here, once. For a
// short while after a failure to connect, this fails at once.
pg_connection *pg_take(pg_server *s, pg_use use, const atomic_bool *stop, pg_error *e);
// Accepts NULL. It never waits: a connection that is busy or in a transaction is closed, which
// rolls that back.
void pg_release(pg_connection *c);
