// A snapshot of the broker, which costs the same however deep the queues are. It takes the lock for
// a few queues at a time, so the queues are not all of one instant.
#pragma once

#include "base/memory.h"
#include "broker/types.h"
#include "message/destination.h"
#include "store/queue_tables.h"

typedef struct {
    int64_t id;
    bool has_stored; // messages that are not delayed
    char *name, *topic, *selector;
    char *last_error;    // of a message that is still in retry: if it can be, the last that failed
    int64_t last_failed; // where to look for it
    char *awaited_room;  // the full queue that one of its listeners waits for, or NULL
    ARRAY(char *) consumers;
    destination_kind kind;
    bool durable;
    queue_counts counts;
    int64_t in_flight, unmatched;
    int64_t oldest_ms; // on the wall clock; 0 if nothing waits
    uint64_t max_depth, enqueued, acknowledged, failed, dead_lettered, duplicates;
} queue_status;

typedef struct {
    ARRAY(queue_status) queues;
    hold_list holds;   // of those queues' listeners
    int64_t next_page; // what to pass as `after`, or 0 if there are no more queues
    store_status store;
    fault refusal; // FAULT_NONE while producers are accepted
} broker_status;

// `out` starts zeroed. The first page comes after 0.
void status_read(broker *b, int64_t after, size_t most_queues, broker_status *out);
// Only the status's `refusal`, which is cheap. It is left alone while producers are not refused.
void status_read_refusal(broker *b, fault *refusal);
void status_free(broker_status *s);
