// The addresses that ports listen on and clients dial.
#pragma once

#include "base/bytes.h"
#include "base/fault.h"

#include <netdb.h>
#include <sys/un.h>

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
