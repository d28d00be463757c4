// What the store does when its files are deleted, renamed, replaced or truncated: it halts until
// the host is restarted, keeps its WAL away from any other database, and saves what it can.
#pragma once

#include "store/checkpoint.h"
#include "store/guard.h"

typedef struct rescue rescue;

// For before the database is first read. Fails if it is empty and a rescued copy lies beside it.
bool rescue_look_for_copies(const char *path, fault *f);
// The guard must hold its files.
rescue *rescue_open(guard *g, fault *f);
void rescue_close(rescue *r);

// Looks at the files. Once it has failed it always does, saying what happened and where the data
// is. Any thread may call it.
bool rescue_check(rescue *r, fault *f);
// Whether a check has failed. It does not look again.
bool rescue_halted(const rescue *r);
// For one thread, once the check has failed and no commit is running. It may copy the whole
// database. Call it again now and then, since more can happen to the files.
void rescue_save(rescue *r, checkpointer *c, bool last_chance);
