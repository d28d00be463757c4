// Listening sockets, on the loop's thread.
#pragma once

#include "net/port_address.h"

#define PORT_URL_SIZE 320

typedef struct port port;

typedef struct {
    const char *url, *scheme, *tls_scheme;
    bool ipc;       // it takes the schemes of port_parse_with_ipc
    bool anonymous; // it needs no users beyond loopback, as for webhooks
    size_t max_connections;
    // Takes a non-blocking socket with TCP_NODELAY set. Call port_forget once it is closed.
    void (*accept)(void *user, int socket);
    void *user;
} port_options;

// Looks the address up and binds it, which may block: so not on the loop's thread.
port *port_open(const port_options *options, fault *f);
// The rest run on the loop's thread, and this comes first. Out of descriptors, accepting pauses. So
// it does at the cap, unless a stranger can be evicted.
void port_start(port *p);
// With the number that was bound, if the URL said 0.
const char *port_url(const port *p);
bool port_uses_tls(const port *p);
bool port_uses_ipc(const port *p);
void port_forget(port *p);
// Stops accepting for good. port_forget may still be called.
void port_stop(port *p);
void port_close(port *p);
