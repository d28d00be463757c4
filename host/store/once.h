// The keys of ctx:once. One of these serves every listener, and only the writer's holder uses it.
#pragma once

#include "store/query.h"

#define ONCE_FOR_EVER 0

typedef struct once once;

once *once_open(sqlite3 *db);
void once_close(once *o);
// Records the key in the caller's savepoint. `*first` is false if the listener already holds it.
// After a failure, the transaction may be lost.
bool once_claim(once *o, bytes listener, bytes key, int64_t keep_ms, bool *first, fault *f);
// Deletes the key, if the listener holds it, in the caller's savepoint.
bool once_forget(once *o, bytes listener, bytes key, fault *f);
// Deletes a bounded number of a listener's keys in the caller's savepoint, and says how many.
bool once_drop_some(once *o, bytes listener, int64_t *dropped, fault *f);
