// Counts of durations, in buckets that grow by a factor of four from 4 µs. The owner locks it.
#pragma once

#include <stdint.h>

// The last bucket has no upper bound.
#define HISTOGRAM_BUCKETS 14

typedef struct {
    uint64_t counts[HISTOGRAM_BUCKETS];
    uint64_t sum_ns;
} histogram;

static inline int64_t histogram_bound_ns(int bucket) {
    return INT64_C(4000) << (2 * bucket);
}

static inline void histogram_add(histogram *h, int64_t duration_ns) {
    int bucket = 0;
    while (bucket < HISTOGRAM_BUCKETS - 1 && duration_ns > histogram_bound_ns(bucket))
        bucket++;
    h->counts[bucket]++;
    h->sum_ns += (uint64_t)duration_ns;
}
