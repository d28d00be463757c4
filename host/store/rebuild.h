// Replaces a table whose pages are damaged with one that has the rows that can still be read.
#pragma once

#include "store/store.h"

// Rebuilds each of the host's tables that fails SQLite's integrity check, in one commit, and sets
// `*rebuilt` if there was one. The old pages stay in the file, unused. The caller holds the writer,
// with no transaction open.
bool rebuild_damaged_tables(store *s, bool *rebuilt, fault *f);
