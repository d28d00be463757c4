// Works out the rows of one commit under the lock, so that they can be written without it.
#pragma once

#include "broker/state.h"

// Moves the open batch to `broker.writing`, and fills `broker.plan`.
void plan_make(broker *b, int64_t now_ms);
// Needs the writer, and not the lock.
bool plan_write(broker *b, fault *f);
void plan_clear(plan *p);
void plan_free(plan *p);
