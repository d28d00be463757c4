// What the STOMP and NNG servers share: a port, its connections, and an orderly end.
#pragma once

#include "net/peer.h"
#include "net/port.h"

typedef struct server server;

// All of these run on the loop's thread.
typedef struct {
    bool ipc; // it also listens on ipc://PATH
    peer_handlers handlers;
    // A new connection, otherwise zeroed. Its `closed` handler must call server_forget.
    peer *(*accept)(void *context, const port *from);
    // It takes no more messages, and delivers none. Confirms still go out.
    void (*stop)(peer *p);
    // It finishes once its last confirms have gone out.
    void (*end)(peer *p);
    // Optional: the users have changed.
    void (*refresh)(peer *p);
} server_protocol;

typedef struct {
    const char *url;
    size_t max_connections;
    int64_t stall_ms;
} server_options;

// One thread at a time may call these, and not the loop's. `context` is for `accept`.
server *server_open(const server_protocol *protocol, void *context, const server_options *options,
                    fault *f);
// As bound.
const char *server_url(const server *s);
// Takes no more connections or messages.
void server_stop(server *s);
// Stops, waits for the last confirms to go out, and frees the server.
void server_close(server *s);
// Applies new users to the connections of every server.
void server_refresh_all(void);

// These two are for protocols.
void server_forget(peer *p);

static inline bool server_stopping(fault *f) {
    return fault_set(f, FAULT_UNAVAILABLE, "the host is stopping");
}
