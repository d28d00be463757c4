// What one piece of work asks of the disk. A full disk is no message's fault, but work that is
// larger than the free space would fill it again on every try, and must answer for that itself.
#pragma once

#include "base/fault.h"
#include "store/vfs.h"

typedef struct broker broker;

typedef struct {
    io_tally io;
    int64_t file_bytes; // or 0: it is measured only after the disk has lately been found full
    bool had_room;      // producers were not being refused for want of space
} footprint;

// These three are for the thread that holds the writer, in an open transaction.
footprint footprint_begin(broker *b);
// SQLite also says "full" of a table that has run out of rowids.
bool footprint_write_failed(const footprint *since);
// After a failed write: if the work itself had taken the room, replaces `cause` to say so.
void footprint_blame(const footprint *since, fault *cause);

// Whether there is room to commit the work and then copy it from the WAL. `since` is NULL for work
// with no SQL. Small work always fits. It fails with FAULT_NO_SPACE.
bool footprint_fits(broker *b, const footprint *since, size_t message_bytes, fault *f);
