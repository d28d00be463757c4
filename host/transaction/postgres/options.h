// What a listener asks of its data source.
#pragma once

#include "postgres/server.h"

typedef struct {
    pg_server *server;
    const char *identity; // the listener's; it must last
    pg_isolation isolation;
    int64_t timeout_ms;
    bool strict;      // each message is ordered after all earlier ones
    bool own_commits; // its handlers commit as they go, apart from the acknowledgement
    bool batches;     // each call has a batch, and so a transaction to itself
} data_source_options;
