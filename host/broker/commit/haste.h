// Brings a queue's retries forward, a bounded step to a commit. It is for the writer's holder, and
// takes the lock itself.
#pragma once

#include "broker/parts.h"

// Set the first two members, and zero the rest.
typedef struct {
    int64_t queue;
    bool snoozes; // as well as messages that have failed
    int64_t next_place;
    size_t count;
    bool finished;
} haste;

// A commit must follow. A failed read stalls the broker.
bool haste_step(broker *b, haste *h, fault *f);
// Takes a step for the breakers that want one. Returns whether they may want more.
bool haste_serve_breakers(broker *b, haste *h);
