// Between NATS messages and ours, in both directions.
#pragma once

#include "adapters/nats/nats_library.h"

// What the reply subject of a JetStream delivery says.
typedef struct {
    bytes stream;
    uint64_t deliveries, sequence, time_ns;
} nats_delivery;

bool nats_message_read_reply(bytes reply, nats_delivery *d);
// Hands a delivery to the link's inbound side.
bool nats_message_deliver(inbound *in, natsMsg *m, fault *f);
// Why NATS can never carry the message, or NULL.
const char *nats_message_defect(const departure *d);
natsStatus nats_message_add_headers(natsMsg *m, const departure *d);
