// Telling the keeper that something awaits a commit, or has gone wrong with the disk.
#pragma once

#include "broker/state.h"

// The longest that work waits for its commit while more keeps coming.
#define COMMIT_WITHIN_NS (5 * NS_PER_MS)
// With more than this uncommitted, producers wait.
#define CONGESTED_BYTES ((size_t)32 << 20)

// Something awaits a commit, which follows within a few milliseconds.
void pending_note(broker *b);
// And somebody waits for it, so it follows as soon as no handler is about to do it anyway.
void pending_hurry(broker *b);
void pending_confirm(broker *b, confirm *c);
// The queue's row may have to be written.
void pending_queue(queue *q);
// The timer is due by this time, unless that is 0.
void pending_deadline(broker *b, ledger_timer timer, int64_t due_ms);
// broker_stall, with the lock held. The pause keeps failures from spinning.
void pending_stall(broker *b, const fault *f);
