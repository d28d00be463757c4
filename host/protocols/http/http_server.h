// HTTP/1.1 connections on one port: framing, keep-alive, limits, timeouts and back-pressure.
// A connection has one request in hand at a time. All but the opening runs on the loop's thread.
#pragma once

#include "protocols/http/http_request.h"

typedef struct http_server http_server;

typedef struct {
    const char *url;
    bool anonymous; // as in port_options
    size_t max_connections;
    int64_t stall_timeout_ms;
    // Sees each request before any of its body is read. It answers, or else sets `handle`.
    void (*admit)(http_request *r);
} http_server_options;

// It may block, as port_open does. Follow it with http_server_start.
http_server *http_server_open(const http_server_options *options, fault *f);
void http_server_start(http_server *s);
const char *http_server_url(const http_server *s);
// Stops accepting, lets every request that is in hand be answered, then frees the server and calls
// `closed`.
void http_server_close(http_server *s, void (*closed)(void *), void *argument);
