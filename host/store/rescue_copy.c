#include "store/rescue_copy.h"

#include "base/buffer.h"
#include "store/backup.h"
#include "store/query.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#define STEP_BYTES (64 << 20)
// SQLite would take a shorter file for a new database, and delete its WAL.
#define SMALLEST_DATABASE_BYTES 512

// A copy that cannot fit should not fill the disk on its way to failing.
static bool has_room(int source, int copy) {
    struct stat file;
    struct statvfs disk;
    if (fstat(source, &file) != 0 || fstatvfs(copy, &disk) != 0)
        return false;
    errno = ENOSPC;
    return (uint64_t)file.st_size <= disk.f_bavail * disk.f_frsize;
}

static bool copy_file(int source, const char *path, off_t least_bytes, fault *f) {
    int copy = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    ssize_t sent = copy >= 0 && has_room(source, copy) ? 1 : -1;
    off_t offset = 0;
    while (sent > 0)
        sent = sendfile(copy, source, &offset, STEP_BYTES);
    bool copied = (sent == 0 && (offset >= least_bytes || ftruncate(copy, least_bytes) == 0) &&
                   fsync(copy) == 0) ||
                  fault_set(f, FAULT_SYSTEM, "cannot write %s: %s", path, strerror(errno));
    if (copy >= 0)
        close(copy);
    if (copy >= 0 && !copied)
        unlink(path);
    return copied;
}

// Closing the connection folds the WAL in, and leaves one file.
static bool fold_and_check(const char *path) {
    static const char *const check[] = {"SELECT quick_check = 'ok' FROM pragma_quick_check"};
    sqlite3 *db = NULL;
    int64_t sound = 0;
    if (sqlite3_open_v2(path, &db, SQLITE_OPEN_READWRITE, NULL) == SQLITE_OK &&
        sqlite3_exec(db, "PRAGMA synchronous = FULL; PRAGMA wal_checkpoint", NULL, NULL, NULL) ==
            SQLITE_OK) {
        query_set *queries = query_open(db, check, 1);
        query_integer(queries, 0, NULL, &sound, &(fault){0});
        query_close(queries);
    }
    sqlite3_close(db);
    return sound;
}

bool rescue_copy_write(const guard *g, const char *target, bool *sound, fault *f) {
    buffer wal = {0}, partial = {0};
    buffer_printf(&wal, "%s-wal%c", target, 0);
    buffer_printf(&partial, "%s.partial%c", target, 0);
    bool frozen = guard_freeze(g, true) ||
                  fault_set(f, FAULT_SYSTEM, "cannot lock the database: %s", strerror(errno));
    bool has_wal = frozen && copy_file(g->fds[FILE_WAL], wal.ptr, 0, f);
    bool has_both =
        has_wal && copy_file(g->fds[FILE_DATABASE], partial.ptr, SMALLEST_DATABASE_BYTES, f);
    guard_freeze(g, false);
    bool written = has_both && backup_publish(partial.ptr, target, f);
    if (has_both)
        unlink(partial.ptr);
    if (has_wal && !written)
        unlink(wal.ptr);
    *sound = written && fold_and_check(target);
    buffer_free(&wal);
    buffer_free(&partial);
    return written;
}
