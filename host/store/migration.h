// Listeners' migrations. Their names are global: each runs once, in name order, and one that has
// been applied may not change. A change of line endings is not a change.
#pragma once

#include "store/store.h"

typedef struct {
    bytes name, text;
} migration;

// Whether any of them has yet to be applied; fails if an applied one has changed. It only reads, so
// any connection will do (see store_connect), and a reload with nothing pending needs no writer.
bool migration_pending(sqlite3 *db, const migration *list, size_t count, bool *pending, fault *f);
// Applies and commits the pending ones, together or not at all, within `timeout_ms`. The list is in
// any order. The caller holds the writer, with no transaction open. FAULT_INVALID blames a
// migration.
bool migration_apply(store *s, const migration *list, size_t count, int64_t timeout_ms, fault *f);
// migration_apply on a scratch connection that has no store, where foreign keys are off.
bool migration_rehearse(sqlite3 *db, const migration *list, size_t count, int64_t timeout_ms,
                        fault *f);
