// The inbound half of the kafka driver: a member of a consumer group.
#pragma once

#include "adapters/kafka/kafka_library.h"

void *kafka_consumer_open(adapter_link *l, fault *f);
void kafka_consumer_close(void *self);
bool kafka_consumer_pump(void *self, const demand *d, int timeout_ms, fault *f);
void kafka_consumer_acknowledge(void *self, bytes receipt);
