// What Litestream needs of the host. It copies the WAL's frames, then checkpoints, and its read
// transaction never ends otherwise. Before 0.5.15 it does not keep writers out between the two, and
// if the WAL starts again there, it misses their frames and its backup cannot be restored. So:
//
//   who starts the WAL again        what the host does
//   the host's commit               appends instead, if Litestream is behind (wal_lock.c)
//   Litestream's commit             lets it only when it is not behind (checkpoint.c)
//   anybody's TRUNCATE checkpoint   keeps the file longer than its frames (vfs.c). Litestream is
//                                   then unsure that it saw the end, and copies the whole database
//
// Any thread may call these.
#pragma once

#include "store/guard.h"

typedef enum { LITESTREAM_UNAWARE, LITESTREAM_BEHIND, LITESTREAM_CAUGHT_UP } litestream_progress;

// Whether it seems to be running on this database. Its directory may be one that it left long ago.
bool litestream_follows(const guard *g);
// How far it has copied the WAL that has this header, whether or not it is running.
litestream_progress litestream_progress_in(const guard *g, const wal_header *header);
