#include "store/wal_buffer.h"

#include "store/wal_index.h"

#include <stddef.h>

// SQLite's Unix layer cannot write 128 KiB or more in one call.
#define WRITE_BYTES_MAX ((128 << 10) - 1)

int wal_buffer_flush(wal_buffer *b, sqlite3_file *wal) {
    int length = (int)b->held.len;
    b->held.len = 0;
    return length ? wal->pMethods->xWrite(wal, b->held.ptr, length, b->held_offset) : SQLITE_OK;
}

int wal_buffer_write(wal_buffer *b, sqlite3_file *wal, const void *data, int length,
                     sqlite3_int64 offset) {
    if (offset != b->held_offset + (sqlite3_int64)b->held.len ||
        b->held.len + (size_t)length > WRITE_BYTES_MAX) {
        int result = wal_buffer_flush(b, wal);
        if (result != SQLITE_OK)
            return result;
        b->held_offset = offset;
    }
    buffer_append(&b->held, (bytes){data, (size_t)length});
    bool was_last_page = b->last_page_follows;
    b->last_page_follows =
        length == sizeof(wal_frame) &&
        memcmp((const char *)data + offsetof(wal_frame, commit), "\0\0\0\0", 4) != 0;
    return was_last_page ? wal_buffer_flush(b, wal) : SQLITE_OK;
}

void wal_buffer_discard(wal_buffer *b) {
    b->held.len = 0;
    b->last_page_follows = false;
}

void wal_buffer_free(wal_buffer *b) {
    buffer_free(&b->held);
}
