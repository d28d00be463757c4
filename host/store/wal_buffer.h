// SQLite writes each frame of a commit with two system calls. This passes them on in large writes.
#pragma once

#include "base/buffer.h"

#include <sqlite3.h>

// Zero-initialise it.
typedef struct {
    buffer held;
    sqlite3_int64 held_offset;
    bool last_page_follows;
} wal_buffer;

// These two return what the file's xWrite does. A commit's last page is never held back.
int wal_buffer_write(wal_buffer *b, sqlite3_file *wal, const void *data, int length,
                     sqlite3_int64 offset);
int wal_buffer_flush(wal_buffer *b, sqlite3_file *wal);
// Drops whatever a failed commit left unwritten.
void wal_buffer_discard(wal_buffer *b);
void wal_buffer_free(wal_buffer *b);
