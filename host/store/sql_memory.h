// Counts what SQLite allocates while it runs a listener's statement.
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef struct {
    int64_t left_bytes;
    bool exceeded;
} sql_budget;

// Charges this thread's allocations to the budget, until it is called with NULL. They fail only a
// little past it, so that most statements that have `exceeded` it can be interrupted instead, with
// memory left to undo them.
void sql_memory_charge(sql_budget *budget);
