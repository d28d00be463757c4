// Blocking HTTP and HTTPS requests, on libcurl. Certificates are verified, redirects are not
// followed, and connections stay open for any client to use. One thread at a time uses a client.
#pragma once

#include "base/fault.h"
#include "base/named_bytes.h"

#include <stdint.h>

typedef struct http_client http_client;

typedef named_bytes http_client_header;

typedef struct {
    bytes method; // absent: GET, or POST if there is a body
    bytes url;
    const http_client_header *headers;
    size_t header_count;
    bytes body;                 // may be absent
    bytes ca, certificate, key; // as pem.h takes them; any may be absent
    int64_t timeout_ms;         // for the whole exchange; at least 1
    const char *ca_file; // without `ca`; NULL for $SSL_CERT_FILE, or else the system's authorities
    bool direct;         // ignores $http_proxy and $https_proxy
} http_client_request;

// It belongs to the client, and lasts until the next request.
typedef struct {
    int status;
    // Names are in lower case and come once each: repeats are joined by ", ", or by a newline for
    // set-cookie.
    const http_client_header *headers;
    size_t header_count;
    // Within limits.body_bytes. If it came compressed, the headers that described it so are gone.
    bytes body;
} http_client_reply;

// Whether the request is well formed. Sending checks this too.
bool http_client_check(const http_client_request *request, fault *f);
// Cheap: libcurl is loaded by the first request.
http_client *http_client_open(void);
// Waits until descriptors can be spared for a request. http_client_send must follow, and otherwise
// does this itself.
void http_client_await_turn(http_client *c);
// True for a reply of any status. FAULT_INVALID is a malformed request, FAULT_TOO_LARGE a reply
// past the limits, FAULT_UNAVAILABLE no reply, and FAULT_FULL a request that the host lacked the
// means to send. No fault quotes the URL's credentials, path or query.
bool http_client_send(http_client *c, const http_client_request *request, http_client_reply *reply,
                      fault *f);
// Accepts NULL.
void http_client_close(http_client *c);
