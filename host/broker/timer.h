// Retries that fall due, and messages that expire while they wait.
#pragma once

#include "broker/state.h"

// As the broker opens: finds the deadlines, and what waiting retries hold back.
bool timer_load(broker *b, fault *f);
// Does a bounded part of what is due, and returns whether a commit should follow at once.
bool timer_step(broker *b, int64_t now_ms);
// The earliest deadline, on the steady clock.
int64_t timer_next_ms(const broker *b);
