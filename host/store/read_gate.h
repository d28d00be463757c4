// The WAL can start again only at a moment when nobody reads it. While it is too long, the gate
// keeps the host's own slow reads from starting, so that those which are running can end.
#pragma once

#include "base/bytes.h"

#include <stdint.h>

typedef struct read_gate read_gate;

typedef struct {
    int64_t began_ns;
    unsigned kind;
    bool slow;
} gated_read;

read_gate *read_gate_new(void);
void read_gate_free(read_gate *g);

// Waits while the gate is shut, unless this statement has always been quick. Whoever holds the
// writer must not call it, and has no need to: nothing is committed during its read.
gated_read read_gate_enter(read_gate *g, bytes statement);
void read_gate_leave(read_gate *g, const gated_read *read);

// A shut gate opens by itself a second after the last slow read has ended.
void read_gate_set_shut(read_gate *g, bool shut);
bool read_gate_has_slow_reads(read_gate *g);
