// The scout reads a backlog ahead of a listener, on a thread and a connection of its own, and scans
// the bodies as JSON. Nothing rests on it: whatever it has not got ready is read in the usual way.
#pragma once

#include "broker/segment.h"
#include "store/ledger.h"

typedef struct scout scout;

scout *scout_open(store *s);
// Accepts NULL.
void scout_close(scout *s);

// The runs that a view is about to read: those of one lane from `first` up to but not including
// `end`.
typedef struct {
    int64_t view, queue, first, end;
} itinerary;

// These two never wait for the disk, so any lock may be held.
void scout_follow(scout *s, itinerary ahead);
// The run's segment if it is ready, or else NULL.
segment *scout_take(scout *s, const ledger_run *row);
