// A gate's keys. A message whose key is held goes into the cursor's siding. When the key is free
// again it takes turns with the other such keys, and with the messages that are new to the cursor.
#pragma once

#include "broker/delivery/cursor.h"
#include "broker/delivery/gate_state.h"

// Makes it if need be. It lasts until the next call.
key_state *gate_keys_state(gate *g, int64_t key);
bool gate_keys_admit(const gate *g, int64_t key);
// Call it when anything that holds the key has changed.
void gate_keys_review(gate *g, int64_t key);
// Gives turns to the keys whose beats have come.
void gate_keys_open(gate *g);
// cursor_step, for a message whose key is free.
cursor_result gate_keys_step(gate *g, uint64_t train, int *budget, claim **found, unsigned *slot);
// Has the consumer woken by then.
void gate_keys_set_alarm(gate *g, int64_t due_ns);
