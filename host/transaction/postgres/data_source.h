// A deployed listener's use of a PostgreSQL server. Its workers share it.
#pragma once

#include "postgres/server.h"
#include "transaction/types.h"

typedef struct {
    pg_server *server;
    const char *identity; // the listener's; it must last
    pg_isolation isolation;
    int64_t timeout_ms;
    bool strict;      // each message is ordered after all earlier ones
    bool own_commits; // its handlers commit as they go, apart from the acknowledgement
    bool batches;     // each call has a batch, and so a transaction to itself
} data_source_options;

// It connects to nothing.
data_source *data_source_open(broker *b, const data_source_options *options);
// No transaction may be running on it. Accepts NULL.
void data_source_close(data_source *source);
