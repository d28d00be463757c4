// Runs another broker's producer and hand-batched consumer, each on a thread of its own.
#pragma once

#include <stdint.h>

typedef struct {
    // Sends these orders, keeping the window full, until the last is confirmed.
    void (*produce)(int64_t first_id, int64_t count);
    // Waits for orders, passes each to table_insert and returns how many there were.
    int64_t (*fetch)(void);
    // Optional. Acknowledges what was fetched, now that it is committed.
    void (*acknowledge)(void);
} peer;

#define PEER_FETCH_COUNT 1000

void peer_run(const peer *p);
