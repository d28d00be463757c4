// Resident runs: finding them, reading them in and letting them go.
#pragma once

#include "broker/state.h"

// A run for the end of a lane, with no messages yet and one pin.
run *run_new(queue *q, int lane, segment *s);
run *run_resident(const queue *q, int64_t key);
// Pins the first run with a key from `first` up to but not including `end`, reading it in if need
// be. `*found` is NULL if there is none. A failed read stalls the broker.
bool run_find(queue *q, int64_t first, int64_t end, run **found);
void run_unpin(run *r);
retry_note *run_note(run *r, unsigned slot);
unsigned run_attempts(const run *r, unsigned slot);
// What dedup knows a lent message by, or NULL if it has no identity. It lasts as long as the run.
const dedup_entry *run_identity(run *r, unsigned slot);
// Its row, once the commit in progress is done.
ledger_run run_row(const run *r);
