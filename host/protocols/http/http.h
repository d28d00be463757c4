// The HTTP port and the webhook port: who may ask, and what answers each path. There is one of each
// in a process. Call these from one thread, which is not the loop's.
#pragma once

#include "broker/broker.h"

typedef struct {
    const char *url;
    broker *broker;
    void *pool; // the management API's handle; webhooks have no use for it
    bool webhooks;
    size_t max_connections;
    int64_t stall_timeout_ms;
} http_options;

// Returns the URL as bound, which lasts until http_close; or NULL.
const char *http_listen(const http_options *options, fault *f);
// Runs a change to what the ports share, such as the webhooks' routes, between two requests.
void http_configure(void (*change)(void *), void *argument);
// `reason` is why the host is not ready, or NULL. Sends are refused until the first call.
void http_set_ready(const char *reason);
// Refuses sends from now on.
void http_quiesce(void);
void http_close(void);
