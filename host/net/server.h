// The STOMP and NNG servers, as their owner sees them. One thread at a time may call these, and
// not the loop's.
#pragma once

#include "broker/broker.h"
#include "net/port.h"

#include <stdatomic.h>

typedef struct {
    const char *url;
    size_t max_connections;
    int64_t stall_ms;
} server_options;

typedef struct server server;

struct server {
    // Takes no more connections or messages, and delivers none. Confirms still go out.
    void (*stop)(server *self);
    // Stops, waits for the last confirms to go out, and frees the server.
    void (*close)(server *self);
    // Acts on new users or a new certificate.
    void (*refresh)(server *self);
    char url[PORT_URL_SIZE]; // as bound
    server *next;            // the owner's
};

server *stomp_server_open(broker *b, const server_options *options, fault *f);
server *nng_server_open(broker *b, const server_options *options, fault *f);

static inline bool server_stopping(fault *f) {
    return fault_set(f, FAULT_UNAVAILABLE, "the host is stopping");
}
