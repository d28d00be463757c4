// A copy of the database that is made through the host's open descriptors, for when no name leads
// to its files any more.
#pragma once

#include "store/guard.h"

// Copies the database and its WAL into `target`, which must not exist, and sets `sound` to whether
// SQLite finds that undamaged. The host must have stopped committing.
bool rescue_copy_write(const guard *g, const char *target, bool *sound, fault *f);
