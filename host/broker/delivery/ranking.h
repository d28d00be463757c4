// Keys by rank, lowest first: a binary heap. Zero-initialise it, and free `items`.
#pragma once

#include "base/memory.h"

#include <stdint.h>

typedef struct {
    int64_t rank, key;
} ranked_key;

typedef ARRAY(ranked_key) ranking;

void ranking_add(ranking *r, int64_t rank, int64_t key);
// Removes the first, and returns its key.
int64_t ranking_take(ranking *r);
void ranking_clear(ranking *r);

// INT64_MAX if it is empty.
static inline int64_t ranking_lowest(const ranking *r) {
    return r->count ? r->items[0].rank : INT64_MAX;
}
