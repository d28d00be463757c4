// Everything that one commit writes. It is worked out under the lock, so that it can be written
// without it, and belongs to whoever holds the writer.
#pragma once

#include "broker/agenda.h"
#include "broker/commit/haste.h"
#include "broker/commit/timers.h"
#include "broker/delivery/flight.h"
#include "broker/queues/packer.h"

// A delayed claim that joins its lane.
typedef struct {
    queue *queue;
    int64_t key, new_key, expires_ms;
} promotion;

typedef struct write_set {
    // What it has taken from the other parts.
    arrivals arrivals;
    settlements settled;
    errands errands;
    claim_rows ended_delays;
    queue_list queues;
    // The rows.
    ARRAY(claim *) changed;  // stored claims that lose messages
    ARRAY(segment *) shrunk; // stored segments that are written again, without what is finished
    claim_rows claims;
    ARRAY(retry_row) retries;    // one with negative attempts is deleted
    ARRAY(queue_row) queue_rows; // these own their strings
    ARRAY(promotion) promotions;
    queue_list erasing;     // dropped queues
    size_t erased;          // how many of those, from the first, are gone once it commits
    buffer slots, messages; // of the segment being written
    haste haste;            // for a breaker. It may go on over several commits
} write_set;

// Whether a dropped queue is ready to be erased.
bool write_set_has_erasing(const broker *b);
// Takes whatever awaits a commit, and works out the rows.
void write_set_fill(broker *b, int64_t now_ms);
// Needs the writer, and not the lock.
bool write_set_write(broker *b, fault *f);
// Once the commit has been applied or abandoned.
void write_set_clear(write_set *w);
void write_set_free(write_set *w);
