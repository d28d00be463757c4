// Bodies scanned as JSON ahead of time, so that the thread that runs the listener has only to build
// the tables. A body that has no scan is decoded in the usual way, errors included.
#pragma once

#include "base/json_scan.h"
#include "message/message.h"

typedef struct {
    unsigned references;
    size_t count; // how many of the messages it got to
    buffer packed;
    uint32_t ends[]; // of each one's part of `packed`, which is empty if it has no scan
} prescan;

// Takes no lock, and does a bounded amount of work. Messages may be NULL. Returns one reference.
prescan *prescan_make(message *const *messages, size_t count);
// Accepts NULL.
void prescan_release(prescan *p);

// Scanning arrivals on the producer's thread pays only while listeners decode them straight from
// memory, and have enough to get on with meanwhile. The caller locks this.
typedef struct {
    size_t waiting; // arrivals since the last commit began, less the decodings since
    size_t credit;  // earned by decoding and spent by scanning, so that unused scans soon stop
} prescan_gauge;

void prescan_note_decoded(prescan_gauge *g);
// Whether to scan this many arrivals.
bool prescan_spend(prescan_gauge *g, size_t count);

// NULL if that message has no scan.
static inline json_packed *prescan_of(const prescan *p, size_t index) {
    if (!p || index >= p->count)
        return NULL;
    uint32_t start = index ? p->ends[index - 1] : 0;
    return start < p->ends[index] ? (json_packed *)(p->packed.ptr + start) : NULL;
}
