// Makes a server ready for a listener: our schema, and then the listener's migrations, which take
// effect together and once, however many hosts race to apply them. It has a thread of its own.
#pragma once

#include "postgres/server.h"

typedef struct pg_preparation pg_preparation;

pg_preparation *pg_preparation_new(pg_server *s, int64_t timeout_ms);
// Copies them. They are applied in this order.
void pg_preparation_add(pg_preparation *p, bytes name, bytes text);
// If this fails it has freed the preparation.
bool pg_preparation_start(pg_preparation *p, fault *f);
// NULL while it runs, for which this waits a moment if asked to. Then FAULT_NONE for a success, and
// FAULT_INVALID blames a migration. Anything else may pass: FAULT_UNAVAILABLE concerns the server.
const fault *pg_preparation_outcome(pg_preparation *p, bool waits);
// Cancels one that has started, and frees it. It does not wait.
void pg_preparation_drop(pg_preparation *p);
