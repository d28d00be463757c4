// A SQLite VFS for tests, which LD_PRELOAD makes the default. disk.lua drives it.
//
// Writes go through to the real file, which plays the page cache. What each one replaces is first
// appended to FILE.unsynced, and a sync empties that, so a power cut can be staged after the
// process is dead. Faults are ordered through files in the working directory:
//
//   disk.fault   "read N", "write N" or "sync N": the Nth of them from now fails. "cut N": the
//                process dies during the Nth sync. It is deleted once it is read
//   disk.full    while it exists no file can grow
//   disk.low     while it exists statvfs finds no free space
//   disk.nosync  connections that open while it exists run with synchronous=OFF
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <sqlite3.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/statvfs.h>
#include <unistd.h>

// Slow enough that most kills land in a sync, and that a confirm sent too early gets out.
#define SYNC_US 1000
#define LAST_SYNC_US 30000

// Follows the real VFS's file, whose methods it overrides.
typedef struct {
    sqlite3_io_methods methods;
    const sqlite3_io_methods *real;
    int undo;
} overlay;

typedef struct {
    int64_t offset, length; // the old bytes follow
} undo_record;

static sqlite3_vfs *real_vfs, vfs;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; // guards the plan and the undo files
static char planned[32];
static long countdown;

static overlay *overlay_of(sqlite3_file *file) {
    return (overlay *)((char *)file + real_vfs->szOsFile);
}

static bool ordered(const char *name) {
    return access(name, F_OK) == 0;
}

static bool strikes(const char *kind) {
    FILE *plan = fopen("disk.fault", "re");
    if (plan) {
        char *number = fgets(planned, sizeof planned, plan) ? strchr(planned, ' ') : NULL;
        if (!number)
            abort();
        *number = 0;
        countdown = strtol(number + 1, NULL, 10);
        fclose(plan);
        unlink("disk.fault");
    }
    if (strcmp(kind, planned) != 0 || --countdown != 0)
        return false;
    fprintf(stderr, "faulty disk: %s\n", kind);
    return true;
}

static void save_old_bytes(sqlite3_file *file, int length, int64_t offset) {
    overlay *o = overlay_of(file);
    size_t size = sizeof(undo_record) + (size_t)length;
    undo_record *record = malloc(size);
    *record = (undo_record){offset, length};
    o->real->xRead(file, record + 1, length, offset); // zeros past the end
    if (write(o->undo, record, size) != (ssize_t)size)
        abort();
    free(record);
}

static int faulty_read(sqlite3_file *file, void *data, int length, sqlite3_int64 offset) {
    pthread_mutex_lock(&lock);
    bool failing = strikes("read");
    pthread_mutex_unlock(&lock);
    return failing ? SQLITE_IOERR_READ : overlay_of(file)->real->xRead(file, data, length, offset);
}

static int faulty_write(sqlite3_file *file, const void *data, int length, sqlite3_int64 offset) {
    overlay *o = overlay_of(file);
    sqlite3_int64 size = 0;
    o->real->xFileSize(file, &size);
    if (offset + length > size && ordered("disk.full"))
        return SQLITE_FULL;
    pthread_mutex_lock(&lock);
    bool failing = strikes("write");
    save_old_bytes(file, length, offset);
    int result = o->real->xWrite(file, data, failing ? length / 2 : length, offset);
    pthread_mutex_unlock(&lock);
    return failing ? SQLITE_IOERR_WRITE : result;
}

static int faulty_sync(sqlite3_file *file, int flags) {
    (void)flags;
    pthread_mutex_lock(&lock);
    if (strikes("cut")) {
        usleep(LAST_SYNC_US);
        raise(SIGKILL);
    }
    usleep(SYNC_US);
    bool synced = !strikes("sync") && ftruncate(overlay_of(file)->undo, 0) == 0;
    pthread_mutex_unlock(&lock);
    return synced ? SQLITE_OK : SQLITE_IOERR_FSYNC;
}

static int faulty_control(sqlite3_file *file, int operation, void *argument) {
    char **pragma = argument;
    if (operation == SQLITE_FCNTL_PRAGMA && ordered("disk.nosync") &&
        sqlite3_stricmp(pragma[1], "synchronous") == 0 && sqlite3_stricmp(pragma[2], "OFF") != 0)
        return SQLITE_OK;
    return overlay_of(file)->real->xFileControl(file, operation, argument);
}

static int faulty_close(sqlite3_file *file) {
    close(overlay_of(file)->undo);
    return overlay_of(file)->real->xClose(file);
}

static int faulty_open(sqlite3_vfs *self, const char *name, sqlite3_file *file, int flags,
                       int *out_flags) {
    (void)self;
    int result = real_vfs->xOpen(real_vfs, name, file, flags, out_flags);
    if (result != SQLITE_OK || !name)
        return result;
    char *path = sqlite3_mprintf("%s.unsynced", name);
    overlay *o = overlay_of(file);
    *o = (overlay){*file->pMethods, file->pMethods,
                   open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600)};
    sqlite3_free(path);
    o->methods.xRead = faulty_read;
    o->methods.xWrite = faulty_write;
    o->methods.xSync = faulty_sync;
    o->methods.xFileControl = faulty_control;
    o->methods.xClose = faulty_close;
    file->pMethods = &o->methods;
    return SQLITE_OK;
}

static int faulty_delete(sqlite3_vfs *self, const char *name, int sync_directory) {
    (void)self;
    int result = real_vfs->xDelete(real_vfs, name, sync_directory);
    char *path = sqlite3_mprintf("%s.unsynced", name);
    unlink(path);
    sqlite3_free(path);
    return result;
}

static int on_connect(sqlite3 *db) {
    if (ordered("disk.nosync"))
        sqlite3_exec(db, "PRAGMA synchronous = OFF", NULL, NULL, NULL);
    return SQLITE_OK;
}

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
int statvfs(const char *path, struct statvfs *disk) {
    int (*real)(const char *, struct statvfs *) = dlsym(RTLD_NEXT, "statvfs");
    int result = real(path, disk);
    if (ordered("disk.low"))
        disk->f_bavail = disk->f_bfree = 0;
    return result;
}

__attribute__((constructor)) static void install(void) {
    real_vfs = sqlite3_vfs_find(NULL);
    vfs = *real_vfs;
    vfs.zName = "faulty";
    vfs.szOsFile += (int)sizeof(overlay);
    vfs.xOpen = faulty_open;
    vfs.xDelete = faulty_delete;
    sqlite3_vfs_register(&vfs, true);
    sqlite3_auto_extension((void (*)(void))on_connect);
}
