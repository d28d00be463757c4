// The ids that were seen within the window. The caller locks it. Lookups read committed data on a
// connection of their own; only dedup_write needs the writer.
#pragma once

#include "store/dedup_set.h"
#include "store/store.h"

typedef struct dedup dedup;

extern const char dedup_schema[];

dedup *dedup_open(store *s, int64_t window_ms, fault *f);
void dedup_close(dedup *d);
// What stands for an id in its scope. This also starts to fetch the memory that its lookup reads.
dedup_entry dedup_prepare(dedup *d, bytes scope, bytes id);
// Whether the id is known, committed or not. Times are on the steady clock.
bool dedup_seen(dedup *d, const dedup_entry *id, int64_t now_ms);
// Makes an id known that is not.
void dedup_remember(dedup *d, dedup_entry id, int64_t now_ms);
// Whether dedup_write has something to do: new ids, or upkeep.
bool dedup_dirty(const dedup *d, int64_t now_ms);
// Writes the new ids into the open transaction, with a bounded amount of upkeep. Lookups, and more
// new ids, go on between this and the dedup_committed or dedup_abandon that follows.
bool dedup_write(dedup *d, int64_t now_ms, fault *f);
void dedup_committed(dedup *d);
// Forgets every id that is not committed, written or not.
void dedup_abandon(dedup *d);
