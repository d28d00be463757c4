// Whether the database works. After a failed read or write the broker stalls: for a moment nothing
// is accepted or delivered, so that failures do not spin.
#pragma once

#include "broker/parts.h"

// With `beyond_repair`, damage is not worth a restart.
struct health *health_open(uint64_t reserve_bytes, bool beyond_repair);

// FAULT_DAMAGED must be about the host's own tables: it restarts the host to repair them.
void health_stall(broker *b, const fault *f);
// A stall that never ends, for a store that has lost its files.
void health_halt(broker *b, const fault *f);
// 0 unless it is stalled.
int64_t health_stalled_until_ns(const broker *b);
void health_end_stall(broker *b);
// A commit has stored or finished messages.
void health_recover(broker *b);
// Fails, with the cause, during a stall.
bool health_works(const broker *b, fault *f);
// Fails if less than the reserve is free. It needs no lock.
bool health_has_room(const broker *b, fault *f);

// These need no lock.
uint64_t health_reserve_bytes(const broker *b);
bool health_disk_low(const broker *b);
void health_set_disk_low(broker *b, bool low);
// Whether a write has failed for want of space in the last few seconds.
bool health_lately_full(const broker *b);
