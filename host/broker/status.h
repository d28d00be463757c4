// A snapshot of the broker, which costs the same however deep the queues are.
#pragma once

#include "base/memory.h"
#include "broker/broker.h"
#include "message/destination.h"
#include "store/ledger.h"

typedef struct {
    char *name, *topic, *selector, *last_error;
    ARRAY(char *) consumers;
    destination_kind kind;
    bool durable;
    ledger_counts counts;
    int64_t in_flight, unmatched;
    int64_t oldest_ms; // on the wall clock; 0 if nothing waits
    uint64_t max_depth, enqueued, acknowledged, failed, dead_lettered, duplicates;
} queue_status;

typedef struct {
    ARRAY(queue_status) queues;
    store_status store;
    fault refusal; // FAULT_NONE while producers are accepted
} broker_status;

// `out` starts zeroed.
void status_read(broker *b, broker_status *out);
// Only the status's `refusal`, which is cheap. It is left alone while producers are not refused.
void status_read_refusal(broker *b, fault *refusal);
void status_free(broker_status *s);
