// The SQLite VFS of the connections that only read. It is the default one, except that a temporary
// file stops growing, as on a full disk, before it would make the host refuse producers.
#pragma once

#include <stdint.h>

#define SPILL_FULL_REASON                                                                          \
    "the statement's temporary files need more room than the database's disk can spare"

// Registers the VFS on first use.
const char *spill_vfs_name(void);
// The free space below which producers are refused.
void spill_vfs_set_reserve(uint64_t reserve_bytes);
