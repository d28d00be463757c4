// Finds a queue's claims, reading in those that are not resident.
#pragma once

#include "broker/queues/claim.h"

typedef enum {
    LOAD_ON_READER,
    // On the writer's connection if that is free: deleting the segment then finds its pages cached.
    LOAD_ON_WRITER,
} load_way;

// The first claim with a key from `first` up to but not including `end`, if it can be had without
// reading: then `*found` is pinned, or NULL if there is none.
bool loader_find_resident(queue *q, int64_t first, int64_t end, claim **found);
// The same for any claim. It lets go of the lock, but its answer is true as it returns. A failed
// read stalls the broker. A slot in STATE_FINISHING may have no message.
bool loader_find(queue *q, int64_t first, int64_t end, load_way way, claim **found);
