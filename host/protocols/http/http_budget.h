// The memory that users' large bodies share on one port. Once it is spent only the oldest of them
// is read, so that it can finish. This runs on the loop's thread.
#pragma once

#include <stdbool.h>
#include <stddef.h>

// Beyond this much, a body counts against the budget, in steps of this size.
#define HTTP_BUDGET_STEP_BYTES 65536

// One body's part. Embed it, zeroed.
typedef struct http_charge {
    size_t size; // above 0 while it is in the budget's list
    struct http_charge *prev, *next;
} http_charge;

// Zero-initialise it.
typedef struct {
    http_charge *charges; // oldest first
    size_t size;
} http_budget;

// Notes that a body is now this large. Returns whether it has grown by a step.
bool http_budget_charge(http_budget *b, http_charge *c, size_t body_bytes);
// Returns whether that has freed any of the budget.
bool http_budget_release(http_budget *b, http_charge *c);
bool http_budget_holds_back(const http_budget *b, const http_charge *c);
