// What a request to the NNG port means: SEND frames, perhaps after one CONNECT frame.
#pragma once

#include "frame/frame.h"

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
// Whether enough of a request has come for nng_request_screen to judge its sender.
bool nng_request_can_screen(bytes start);
// Whether the rest of a request is worth reading. `length` is that of all of it.
bool nng_request_screen(nng_request *r, bytes start, uint64_t length, fault *f);
// Frees the messages, if the broker has not taken them.
void nng_request_discard(nng_request *r);
