// The ids that were seen within the window. The caller locks it, except for the two calls that
// reach the disk, dedup_read and dedup_write. Times are on the steady clock.
#pragma once

#include "store/dedup_set.h"
#include "store/store.h"

typedef struct dedup dedup;

// An id, and how far the search for it on disk has got.
typedef struct {
    dedup_entry entry;
    int64_t searched_to; // the generations before this one have been searched
    int64_t found_ms;    // when it was last seen in those, or 0
    int64_t bucket,
        started_ms; // the row that dedup_read must look in, or 0; its generation's start
} dedup_key;

// Stands for no id, and needs no read.
#define DEDUP_NO_KEY ((dedup_key){.searched_to = INT64_MAX})

dedup *dedup_open(store *s, int64_t window_ms, fault *f);
void dedup_close(dedup *d);
// What stands for an id in its scope. This also starts to fetch the memory that its lookup reads.
dedup_key dedup_prepare(dedup *d, bytes scope, bytes id);
// Call these two in turn until no read is needed. That answer holds until the next dedup_plan.
bool dedup_needs_read(const dedup *d, dedup_key *key);
bool dedup_read(dedup *d, dedup_key *key, fault *f);
// Whether the id is known, committed or not. It must need no read.
bool dedup_seen(const dedup *d, const dedup_key *key, int64_t now_ms);
// Makes an id known.
void dedup_remember(dedup *d, const dedup_key *key, int64_t now_ms);
// Whether a commit has something to do: new ids, or upkeep.
bool dedup_dirty(const dedup *d, int64_t now_ms);

// The rest is for the writer's holder. Lookups, and more new ids, go on meanwhile.

// Works out what to write: the new ids, and a bounded amount of upkeep.
void dedup_plan(dedup *d, int64_t now_ms);
// Writes that into the open transaction.
bool dedup_write(dedup *d, fault *f);
void dedup_committed(dedup *d);
// Forgets every id that is not committed, written or not.
void dedup_abandon(dedup *d);
