// Sees one delivery through: its history of crashes, an instance, the call, and the settlement.
#pragma once

#include "pool/scheduling/state.h"

// One worker's turn at one listener.
typedef struct {
    runner *runner;
    listener *listener;
    instance *instance; // made when it is first needed, and closed if a call spoils it
    int64_t now_ns;     // when the last call ended
    bool shared;        // other workers may be serving the listener too
    bool start_failed;
    bool on_trial; // the message is: see crash_file.h
    tally tally;
    fault trouble; // why its data source could not be used, if it could not
} time_slice;

// Returns how long the call ran before it asked for the writer, or in all if the runner does not
// time that; for ever, if it blocked.
int64_t dispatch(time_slice *s, delivery *d);
// For a listener on PostgreSQL: takes a bundle of deliveries and sees them through. Returns false
// if there was none. `wants_help` is called if more may be waiting.
bool dispatch_bundle(time_slice *s, void (*wants_help)(void *listener));
// Sees through the delivery whose call has been abandoned, on the thread that takes over.
void dispatch_take_over(time_slice *s);
// Adds the time_slice's tally to the listener's. Needs the pool's lock.
void dispatch_report(const time_slice *s);
