// Sends to a host's NNG port in atomic batches, in order: one fills while the one before it is in
// flight. Each has a dedup id, so a repeat never duplicates. One thread at a time may use it.
#pragma once

#include "frame/frame.h"

typedef struct nng_client nng_client;

typedef struct {
    const char *url;
    const char *token, *ca_path; // each may be NULL
    int timeout_ms;
} nng_client_options;

nng_client *nng_client_open(const nng_client_options *options, fault *f);
void nng_client_close(nng_client *c);
// Begins the headers of the messages that follow. Add to them with frame_put.
frame_writer nng_client_headers(nng_client *c);
// A refused message ends the sending: every one before it is confirmed, and none after it is sent.
bool nng_client_send(nng_client *c, bytes body, fault *f);
// Waits until every message is confirmed.
bool nng_client_flush(nng_client *c, fault *f);
uint64_t nng_client_confirmed(const nng_client *c);
