// A nameless file beside the database, for blocks that are read back once, in order. It stops
// growing before it would make the host refuse producers.
#pragma once

#include "base/buffer.h"
#include "base/fault.h"

typedef struct spool spool;

// It fails with FAULT_UNAVAILABLE.
spool *spool_open(fault *f);
// Accepts NULL.
void spool_close(spool *s);
// It fails with FAULT_NO_SPACE for want of room.
bool spool_write(spool *s, bytes block, fault *f);
// Replaces the buffer's content with the next block, or empties it if there is none.
bool spool_read(spool *s, buffer *block, fault *f);
