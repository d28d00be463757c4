// Webhooks: fixed paths that take a request from outside as a message, with no user's token. This
// runs on the loop's thread.
#pragma once

#include "broker/broker.h"
#include "protocols/http/webhook_verify.h"

typedef struct {
    char *path;
    char *destination;            // canonical
    const webhook_scheme *scheme; // or NULL, if anybody may send
    ARRAY(buffer) keys;
    uint64_t max_bytes;       // on disk; 0 for no bound
    int64_t reply_timeout_ms; // 0 unless the listener's reply is the answer
    int64_t quiet_until_ns;   // no refusal is logged before this
    uint64_t unlogged;        // refusals since the last that was
} webhook;

typedef ARRAY(webhook) webhook_list;

// Takes the list, and all that it points to.
void webhook_replace(webhook_list list);
// Sees the head of a request. It answers, or else sets the limit for the body and returns true.
bool webhook_admit(http_request *r);
void webhook_send(http_request *r, broker *b);
