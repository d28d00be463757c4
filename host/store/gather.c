#include "store/gather.h"

#include "base/memory.h"

// SQLite's Unix layer cannot write 128 KiB or more in one call.
#define WRITE_BYTES_MAX ((128 << 10) - 1)
// In a frame's header, the second word is nonzero for the last frame of a commit.
#define FRAME_HEADER_BYTES 24
#define COMMIT_WORD 4

static gather *gather_of(sqlite3_file *wal) {
    return CONTAINER_OF(wal->pMethods, gather, methods);
}

// The real methods get the file as they left it.
#define CALL_REAL(g, result, call)                                                                 \
    do {                                                                                           \
        (g)->wal->pMethods = (g)->real;                                                            \
        (result) = (g)->real->call;                                                                \
        (g)->wal->pMethods = &(g)->methods;                                                        \
    } while (0)

static int flush(gather *g) {
    int result = SQLITE_OK;
    if (g->held.len)
        CALL_REAL(g, result, xWrite(g->wal, g->held.ptr, (int)g->held.len, g->held_offset));
    g->held.len = 0;
    return result;
}

static int write_later(sqlite3_file *wal, const void *data, int length, sqlite3_int64 offset) {
    gather *g = gather_of(wal);
    if (offset != g->held_offset + (sqlite3_int64)g->held.len ||
        g->held.len + (size_t)length > WRITE_BYTES_MAX) {
        int result = flush(g);
        if (result != SQLITE_OK)
            return result;
        g->held_offset = offset;
    }
    buffer_append(&g->held, (bytes){data, (size_t)length});
    bool was_last_page = g->last_page_follows;
    g->last_page_follows = length == FRAME_HEADER_BYTES &&
                           memcmp((const char *)data + COMMIT_WORD, "\0\0\0\0", 4) != 0;
    return was_last_page ? flush(g) : SQLITE_OK;
}

// A write that fails here is reported as the write that it is.
#define AFTER_FLUSH(call)                                                                          \
    gather *g = gather_of(wal);                                                                    \
    int result = flush(g);                                                                         \
    if (result == SQLITE_OK)                                                                       \
        CALL_REAL(g, result, call);                                                                \
    return result

static int read_written(sqlite3_file *wal, void *data, int length, sqlite3_int64 offset) {
    AFTER_FLUSH(xRead(wal, data, length, offset));
}

static int sync_written(sqlite3_file *wal, int flags) {
    AFTER_FLUSH(xSync(wal, flags));
}

static int size_written(sqlite3_file *wal, sqlite3_int64 *size) {
    AFTER_FLUSH(xFileSize(wal, size));
}

static int truncate_written(sqlite3_file *wal, sqlite3_int64 size) {
    AFTER_FLUSH(xTruncate(wal, size));
}

void gather_begin(gather *g, sqlite3_file *wal) {
    g->wal = wal;
    g->real = wal->pMethods;
    g->methods = *g->real;
    g->methods.xWrite = write_later;
    g->methods.xRead = read_written;
    g->methods.xSync = sync_written;
    g->methods.xFileSize = size_written;
    g->methods.xTruncate = truncate_written;
    wal->pMethods = &g->methods;
}

void gather_end(gather *g) {
    g->wal->pMethods = g->real;
    g->held.len = 0;
    g->last_page_follows = false;
}

void gather_free(gather *g) {
    buffer_free(&g->held);
}
