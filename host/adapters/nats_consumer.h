// The durable JetStream consumer that a listener pulls from.
#pragma once

#include "adapters/nats_library.h"

// How to pull from it. A limit is 0 where the consumer sets none.
typedef struct {
    char *subject; // the caller's
    int64_t ack_wait_ms;
    int64_t most_messages, most_bytes, longest_wait_ns;
} pull_terms;

// Finds the stream, then makes the consumer or checks the one that is there.
bool nats_consumer_bind(adapter_link *l, natsConnection *connection, pull_terms *terms, fault *f);
