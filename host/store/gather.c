#include "store/gather.h"

#include "store/wal_index.h"

#include <stddef.h>

// SQLite's Unix layer cannot write 128 KiB or more in one call.
#define WRITE_BYTES_MAX ((128 << 10) - 1)

int gather_flush(gather *g, sqlite3_file *wal) {
    int length = (int)g->held.len;
    g->held.len = 0;
    return length ? wal->pMethods->xWrite(wal, g->held.ptr, length, g->held_offset) : SQLITE_OK;
}

int gather_write(gather *g, sqlite3_file *wal, const void *data, int length, sqlite3_int64 offset) {
    if (offset != g->held_offset + (sqlite3_int64)g->held.len ||
        g->held.len + (size_t)length > WRITE_BYTES_MAX) {
        int result = gather_flush(g, wal);
        if (result != SQLITE_OK)
            return result;
        g->held_offset = offset;
    }
    buffer_append(&g->held, (bytes){data, (size_t)length});
    bool was_last_page = g->last_page_follows;
    g->last_page_follows =
        length == sizeof(wal_frame) &&
        memcmp((const char *)data + offsetof(wal_frame, commit), "\0\0\0\0", 4) != 0;
    return was_last_page ? gather_flush(g, wal) : SQLITE_OK;
}

void gather_discard(gather *g) {
    g->held.len = 0;
    g->last_page_follows = false;
}

void gather_free(gather *g) {
    buffer_free(&g->held);
}
