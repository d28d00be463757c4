#include "store/spool.h"

#include "base/memory.h"
#include "store/spill_vfs.h"

#include <sqlite3.h>
#include <sys/param.h>

// The most that SQLite's files take in one call.
#define PIECE_BYTES ((size_t)64 << 10)

struct spool {
    int64_t written_bytes, read_bytes;
    sqlite3_file file; // the VFS's own fields follow
};

spool *spool_open(fault *f) {
    sqlite3_vfs *vfs = sqlite3_vfs_find(spill_vfs_name());
    spool *s = memory_zeroed(sizeof *s + (size_t)vfs->szOsFile);
    int flags = SQLITE_OPEN_TEMP_JOURNAL | SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE |
                SQLITE_OPEN_EXCLUSIVE | SQLITE_OPEN_DELETEONCLOSE;
    if (vfs->xOpen(vfs, NULL, &s->file, flags, &flags) == SQLITE_OK)
        return s;
    free(s);
    fault_set(f, FAULT_UNAVAILABLE, "cannot open a temporary file");
    return NULL;
}

void spool_close(spool *s) {
    if (s)
        s->file.pMethods->xClose(&s->file);
    free(s);
}

static bool check(int result, fault *f) {
    if (result == SQLITE_FULL)
        return fault_set(f, FAULT_NO_SPACE, SPILL_FULL_REASON);
    return result == SQLITE_OK ||
           fault_set(f, FAULT_SYSTEM, "a temporary file failed: %s", sqlite3_errstr(result));
}

static bool write_all(spool *s, const char *from, size_t length, int64_t offset, fault *f) {
    int result = SQLITE_OK;
    for (size_t done = 0; result == SQLITE_OK && done < length; done += PIECE_BYTES)
        result = s->file.pMethods->xWrite(
            &s->file, from + done, (int)MIN(PIECE_BYTES, length - done), offset + (int64_t)done);
    return check(result, f);
}

bool spool_write(spool *s, bytes block, fault *f) {
    int64_t start = s->written_bytes + (int64_t)sizeof block.len;
    if (!write_all(s, (const char *)&block.len, sizeof block.len, s->written_bytes, f) ||
        !write_all(s, block.ptr, block.len, start, f))
        return false;
    s->written_bytes = start + (int64_t)block.len;
    return true;
}

static bool read_all(spool *s, char *to, size_t length, fault *f) {
    int result = SQLITE_OK;
    for (size_t done = 0; result == SQLITE_OK && done < length; done += PIECE_BYTES)
        result = s->file.pMethods->xRead(&s->file, to + done, (int)MIN(PIECE_BYTES, length - done),
                                         s->read_bytes + (int64_t)done);
    s->read_bytes += (int64_t)length;
    return check(result, f);
}

bool spool_read(spool *s, buffer *block, fault *f) {
    size_t length = block->len = 0;
    return s->read_bytes == s->written_bytes ||
           (read_all(s, (char *)&length, sizeof length, f) &&
            read_all(s, buffer_extend(block, length), length, f));
}
