// The broker's own thread. It commits what nobody else does, wakes for the timers, and watches the
// disk and the clock.
#pragma once

#include "broker/queues/queue.h"

// Call these three without the lock.

// Sets the steady clock to carry on from where the database last saw it.
struct housekeeper *housekeeper_open(broker *b, fault *f);
bool housekeeper_start(broker *b, fault *f);
// Accepts one that has not been opened or started.
void housekeeper_close(broker *b);

// Takes over a count of unmatched messages that has more steps to go.
void housekeeper_count_unmatched(queue *q);
