// What connections and servers share.
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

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
    const char *server_name;
    uint64_t generation; // the server's, when this was opened
    bool pooled;         // a pooler is in between, so a session lasts for one transaction
    bool lingers;        // since pg_begin, a listener has left settings, locks or cursors in the
                         // transaction
    unsigned savepoints; // how many listeners' statements have taken since pg_begin
} pg_connection;

typedef enum { PG_SERIALIZABLE, PG_REPEATABLE_READ, PG_READ_COMMITTED, PG_READ_ONLY } pg_isolation;

// Whatever is NULL is left to the URL, and then to libpq's defaults.
typedef struct {
    const char *url, *user, *password;
    const char *database;
    bool tls; // verifies the server's certificate and name
    const char *ca, *certificate, *key;
    unsigned pool_size;
} pg_settings;

// Each use has its own `pool_size` connections, so that none of them waits for another.
typedef enum { PG_FOR_WRITING, PG_FOR_READING, PG_FOR_LINKS, PG_USES } pg_use;
