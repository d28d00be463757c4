// SQLite writes each frame of a commit with two system calls. While a commit runs, this stands in
// for the WAL file's methods and passes its frames on in large writes.
#pragma once

#include "base/buffer.h"

#include <sqlite3.h>

// Zero-initialise it.
typedef struct {
    sqlite3_io_methods methods;
    const sqlite3_io_methods *real;
    sqlite3_file *wal;
    buffer held;
    sqlite3_int64 held_offset;
    bool last_page_follows;
} gather;

void gather_begin(gather *g, sqlite3_file *wal);
// Drops whatever a failed commit left unwritten.
void gather_end(gather *g);
void gather_free(gather *g);
