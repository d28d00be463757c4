// A SQLite VFS for tests, which LD_PRELOAD makes the default. It holds up a checkpoint as a
// scheduler might, at one of two points:
//
//   start    before it takes the checkpoint lock
//   header   just after it has read the WAL's header, if that is new to its connection
//
// A checkpoint that finds the file POINT.hold in the working directory renames it POINT.held, and
// waits until that is deleted. With CHECKPOINT_PAUSE_MS set, each sleeps that long at `header`.
#include <sqlite3.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define CHECKPOINT_LOCK 1

// Follows the real VFS's file, whose methods it overrides.
typedef struct {
    sqlite3_io_methods methods;
    const sqlite3_io_methods *real;
    bool checkpointing;
} overlay;

static sqlite3_vfs *real_vfs, vfs;

static overlay *overlay_of(sqlite3_file *file) {
    return (overlay *)((char *)file + real_vfs->szOsFile);
}

static void wait_if_ordered(const char *hold, const char *held) {
    if (rename(hold, held) != 0)
        return;
    while (access(held, F_OK) == 0)
        usleep(1000);
}

static int slow_lock(sqlite3_file *file, int first, int count, int flags) {
    overlay *o = overlay_of(file);
    bool taking = flags & SQLITE_SHM_LOCK;
    if (first == CHECKPOINT_LOCK && taking)
        wait_if_ordered("start.hold", "start.held");
    int result = o->real->xShmLock(file, first, count, flags);
    if (first == CHECKPOINT_LOCK)
        o->checkpointing = taking && result == SQLITE_OK;
    return result;
}

static int slow_unfetch(sqlite3_file *file, sqlite3_int64 offset, void *page) {
    if (overlay_of(file)->checkpointing) {
        const char *pause_ms = getenv("CHECKPOINT_PAUSE_MS");
        if (pause_ms)
            usleep(1000 * (useconds_t)strtoul(pause_ms, NULL, 10));
        wait_if_ordered("header.hold", "header.held");
    }
    return overlay_of(file)->real->xUnfetch(file, offset, page);
}

static int slow_open(sqlite3_vfs *self, const char *name, sqlite3_file *file, int flags,
                     int *out_flags) {
    (void)self;
    int result = real_vfs->xOpen(real_vfs, name, file, flags, out_flags);
    if (result != SQLITE_OK || !(flags & SQLITE_OPEN_MAIN_DB))
        return result;
    overlay *o = overlay_of(file);
    *o = (overlay){*file->pMethods, file->pMethods, false};
    o->methods.xShmLock = slow_lock;
    o->methods.xUnfetch = slow_unfetch;
    file->pMethods = &o->methods;
    return SQLITE_OK;
}

__attribute__((constructor)) static void install(void) {
    real_vfs = sqlite3_vfs_find(NULL);
    vfs = *real_vfs;
    vfs.zName = "slow_checkpoint";
    vfs.szOsFile += (int)sizeof(overlay);
    vfs.xOpen = slow_open;
    sqlite3_vfs_register(&vfs, true);
}
