// The database's format: recognising it, and creating it.
#pragma once

#include "base/fault.h"

#include <sqlite3.h>

extern const char schema_migrations_table[];
// Those of timer_table.h and step_table.h.
extern const char schema_flow_tables[];

// Reads only, and accepts the earlier formats that upgrade.h knows. `*needs_creating` is set for a
// file that may become ours: an empty one, or one that has been given the outbox table.
bool schema_check(sqlite3 *db, bool *needs_creating, fault *f);
bool schema_create(sqlite3 *db, fault *f);
