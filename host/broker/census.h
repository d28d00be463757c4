// Counts a queue's messages that no consumer's selector wants, in one incremental pass that starts
// when somebody asks, and again whenever the selectors change.
#pragma once

#include "broker/state.h"

void census_ask(queue *q);
// Does a bounded part of the counting that was asked for, and returns whether more is left.
bool census_step(broker *b);
// The message is leaving its queue.
void census_leave(run *r, unsigned slot);
