// SQLite writes each frame of a commit with two system calls. This passes them on in large writes.
#pragma once

#include "base/buffer.h"

#include <sqlite3.h>

// Zero-initialise it.
typedef struct {
    buffer held;
    sqlite3_int64 held_offset;
    bool last_page_follows;
} gather;

// These two return what the file's xWrite does. A commit's last page is never held back.
int gather_write(gather *g, sqlite3_file *wal, const void *data, int length, sqlite3_int64 offset);
int gather_flush(gather *g, sqlite3_file *wal);
// Drops whatever a failed commit left unwritten.
void gather_discard(gather *g);
void gather_free(gather *g);
