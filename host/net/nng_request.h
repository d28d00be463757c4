// What a request to the NNG port means: SEND frames, perhaps after one CONNECT frame.
#pragma once

#include "message/frame.h"

// Zero-initialise it, and reuse it.
typedef struct {
    ARRAY(message *) messages; // the caller's, after a successful read
    buffer dedup_id;           // empty for none
    buffer receipt;            // the last one asked for; `ptr` is NULL for none
    bool admitted;             // its sender may use the host, whatever else is wrong
    frame_parser parser;
    draft draft;
} nng_request;

bool nng_request_read(nng_request *r, bytes text, fault *f);
// Frees the messages, if the broker has not taken them.
void nng_request_discard(nng_request *r);
void nng_request_free(nng_request *r);
