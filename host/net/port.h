// Listening addresses, and listening sockets on the loop's thread.
#pragma once

#include "base/bytes.h"
#include "base/fault.h"

#include <netdb.h>
#include <sys/un.h>

#define PORT_URL_SIZE 320

// What a URL such as tcp://127.0.0.1:61613, https://[::1]:0 or tcp://*:7470 names.
typedef struct {
    bool tls, ipc;
    char host[256]; // without brackets; "0.0.0.0" for `*` or nothing; the path, for IPC
    unsigned number;
} port_address;

// `scheme` and `tls_scheme` are the two that are accepted: "http" and "https", "tcp" and "tls+tcp".
bool port_parse(const char *url, const char *scheme, const char *tls_scheme, port_address *out,
                fault *f);
// port_parse for tcp://, tls+tcp:// and ipc://PATH.
bool port_parse_with_ipc(const char *url, port_address *out, fault *f);
// Whether a name, or an address with or without brackets, is loopback on its face: it is never
// looked up, so this suits a Host header (less its port).
bool port_is_loopback(bytes host);
// The caller's list, for freeaddrinfo, or NULL.
struct addrinfo *port_resolve(const port_address *address, fault *f);
// The same for an IPC address. The result points to `path`.
struct addrinfo port_locate_ipc(const port_address *address, struct sockaddr_un *path);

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
