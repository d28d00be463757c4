#include "store/spill_vfs.h"

#include "base/lock.h"

#include <pthread.h>
#include <sqlite3.h>
#include <stdatomic.h>
#include <sys/statvfs.h>

// Handlers drain a disk that is below its reserve, so a file of this size is always allowed.
#define SMALL_FILE_BYTES (8 << 20)
#define CHECK_EVERY_BYTES (256 << 10)
// For the WAL, and for what all the readers write between their checks.
#define MARGIN_BYTES (64 << 20)

static sqlite3_vfs vfs, *real_vfs;
static _Atomic uint64_t reserved_bytes;
// Every temporary file has the same methods, which the first one shows.
static ranked_lock first_file = RANKED_LOCK(LOCK_LEAF);
static const sqlite3_io_methods *real_methods;
static sqlite3_io_methods methods;

static int write_file(sqlite3_file *file, const void *data, int length, sqlite3_int64 offset) {
    sqlite3_int64 end = offset + length;
    struct statvfs disk;
    if (end > SMALL_FILE_BYTES && offset / CHECK_EVERY_BYTES != end / CHECK_EVERY_BYTES &&
        statvfs(sqlite3_temp_directory, &disk) == 0 &&
        disk.f_bavail * disk.f_frsize < reserved_bytes + MARGIN_BYTES)
        return SQLITE_FULL;
    return real_methods->xWrite(file, data, length, offset);
}

static int open_file(sqlite3_vfs *unused, const char *name, sqlite3_file *file, int flags,
                     int *out_flags) {
    (void)unused;
    int result = real_vfs->xOpen(real_vfs, name, file, flags, out_flags);
    if (result != SQLITE_OK || name)
        return result;
    lock_take(&first_file);
    if (!real_methods) {
        real_methods = file->pMethods;
        methods = *real_methods;
        methods.iVersion = 1; // or the sorter would allocate its space in advance
        methods.xWrite = write_file;
    }
    lock_drop(&first_file);
    file->pMethods = &methods;
    return result;
}

static void register_vfs(void) {
    real_vfs = sqlite3_vfs_find(NULL);
    vfs = *real_vfs;
    vfs.zName = "moonbean-spill";
    vfs.xOpen = open_file;
    sqlite3_vfs_register(&vfs, 0);
}

const char *spill_vfs_name(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, register_vfs);
    return vfs.zName;
}

void spill_vfs_set_reserve(uint64_t reserve_bytes) {
    reserved_bytes = reserve_bytes;
}
