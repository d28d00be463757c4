// The durable JetStream consumer that a listener pulls from.
#pragma once

#include "adapters/nats/nats_watch.h"

// Zero-initialise it. A limit is 0 where the consumer sets none.
typedef struct {
    char *subject; // takes pulls
    int64_t ack_wait_ms;
    int64_t most_messages, most_bytes, longest_wait_ns;
    nats_watch *watch; // NULL for a non-durable subscription
    // Private.
    jsCtx *js;
    char *stream;
} nats_consumer;

// Finds the stream, then makes the consumer or checks the one that is there.
bool nats_consumer_bind(nats_consumer *c, adapter_link *l, natsConnection *connection, fault *f);
// It accepts a consumer that was not bound.
void nats_consumer_free(nats_consumer *c);
