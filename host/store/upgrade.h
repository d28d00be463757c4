// Brings a database of an earlier format up to date. It goes a few megabytes to a commit, so memory
// is bounded, the file barely grows, and after a kill the next start carries on.
#pragma once

#include "store/store.h"

// Does nothing to a current database. The caller holds the writer, with no transaction open.
bool upgrade_run(store *s, fault *f);
