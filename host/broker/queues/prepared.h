// What the body_preparer has made of some messages, ahead of their delivery. A consumer must manage
// without it, since any body may be left out.
#pragma once

#include "broker/types.h"

typedef struct {
    unsigned references;
    size_t count; // how many of the messages it got to
    buffer results;
    uint32_t ends[]; // of each one's part of `results`, which is empty if it has none
} prepared_bodies;

// Needs no lock, and does a bounded amount of work. Messages may be NULL. Returns one reference.
prepared_bodies *prepared_make(body_preparer *prepare, message *const *messages, size_t count);
// Accepts NULL.
void prepared_release(prepared_bodies *p);

// Preparing arrivals on the producer's thread pays only while listeners decode them straight from
// memory, and have enough to get on with meanwhile.
typedef struct {
    size_t waiting; // arrivals since the last commit began, less the decodings since
    size_t credit;  // earned by decoding and spent by preparing, so that unused work soon stops
} prepare_gauge;

void prepared_note_decoded(prepare_gauge *g);
// Whether to prepare this many arrivals.
bool prepared_spend(prepare_gauge *g, size_t count);

// NULL if that message was left out.
static inline void *prepared_of(const prepared_bodies *p, size_t index) {
    if (!p || index >= p->count)
        return NULL;
    uint32_t start = index ? p->ends[index - 1] : 0;
    return start < p->ends[index] ? p->results.ptr + start : NULL;
}
