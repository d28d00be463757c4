// Counts a queue's messages that no consumer's selector wants, in one incremental pass that starts
// when somebody asks, and again whenever the selectors change.
#pragma once

#include "broker/delivery/outlet.h"

// Returns whether the count now waits for unmatched_step.
bool unmatched_ask(queue *q);
// Does a bounded part of the counting, and returns whether more is left. It lets go of the lock.
bool unmatched_step(queue *q);
// The message is leaving its queue.
void unmatched_leave(const claim *c, unsigned slot, const message *m);
