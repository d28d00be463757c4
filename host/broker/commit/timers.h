// Retries that fall due, messages that expire while they wait, and delays that end. They act at the
// start of a commit: with the writer held, the rows that they read cannot change under them.
#pragma once

#include "broker/parts.h"
#include "store/queue_tables.h"

typedef ARRAY(claim_row) claim_rows;

// Call these with the writer and without the lock.

// As the broker opens: finds the deadlines, and what waiting retries hold back.
bool timers_load(broker *b, fault *f);
// Does a bounded part of what is due. The delayed claims that are due go into `ended`, for the
// commit to move to their lanes. A failed read stalls the broker.
void timers_fire(broker *b, int64_t now_ms, claim_rows *ended);
