// The outbound side of a link. It takes what handlers have sent from the connection's queue, in
// order, and keeps each message there until the outside system has confirmed it.
#pragma once

#include "adapters/link.h"

outbound *outbound_open(adapter_link *l, fault *f);
void outbound_close(outbound *out);
// Drives a session until it fails or the link stops. What is unconfirmed then returns to the queue.
bool outbound_serve(outbound *out, void *session, fault *f);

// For drivers. A serial that is not awaited is ignored.

// Narrows how many messages may be unconfirmed at once.
void outbound_limit(outbound *out, size_t count);
void outbound_confirm(outbound *out, uint64_t serial);
// Dead-letters a message that the outside system can never take.
void outbound_reject(outbound *out, uint64_t serial, const char *reason);
// Whether just one message is unconfirmed.
bool outbound_alone(const outbound *out);
