// Reads a backlog ahead of a listener, on a thread and a connection of its own, and prepares the
// bodies. Nothing rests on it: whatever it has not got ready is read in the usual way.
#pragma once

#include "broker/queues/segment.h"

typedef struct read_ahead read_ahead;

read_ahead *read_ahead_open(store *s, body_preparer *prepare);
// Accepts NULL.
void read_ahead_close(read_ahead *s);

// The claims that a cursor is about to read: those of one lane from `first` up to but not including
// `end`.
typedef struct {
    int64_t cursor, queue, first, end;
} claim_range;

// These two never wait for the disk, and may be called with the lock or without.
void read_ahead_follow(read_ahead *s, claim_range ahead);
// The claim's segment if it is ready, or else NULL.
segment *read_ahead_take(read_ahead *s, const claim_row *row);
