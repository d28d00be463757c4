// A SQLite VFS for tests, which LD_PRELOAD makes the default. disk.lua drives it.
//
// Writes go through to the real file, which plays the page cache. What each one replaces is first
// added to FILE.unsynced, and a sync empties that, so a power cut can be staged once every process
// that has the file open is dead. Faults are ordered through files in the working directory:
//
//   disk.read, disk.write, disk.sync
//                 hold N: the Nth of them from now fails. Each is deleted once it is read
//   disk.commit   likewise for writes to the WAL, which a checkpoint cannot take for itself
//   disk.cut      likewise: the process dies during the Nth sync
//   disk.full     while it exists no file can grow
//   disk.nowrite  while it exists every write finds the disk full, as where files are copy-on-write
//   disk.low      while it exists statvfs finds no free space
//   disk.nosync   connections that open while it exists run with synchronous=OFF
//   disk.unlucky  while it exists a checkpoint loses the processor at the worst moments
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <sqlite3.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/statvfs.h>
#include <unistd.h>

// Slow enough that most kills land in a sync, and that a confirm sent too early gets out.
#define SYNC_US 1000
#define LAST_SYNC_US 30000

// In the WAL's index: the lock that a checkpoint holds, and the places of some 32-bit words.
#define CHECKPOINT_LOCK 1
#define INDEX_PAGE_BYTES 32768
enum { LAST_FRAME = 4, SALT = 8, FRAMES_COPIED = 24 };
// An unlucky checkpoint looks this often for the moment that it awaits, and this many times.
#define LOOK_US 50
#define LOOKS 300

// Follows the real VFS's file, whose methods it overrides.
typedef struct {
    sqlite3_io_methods methods;
    const sqlite3_io_methods *real;
    int undo; // flock guards it, against other processes too
    bool checkpointing, is_wal;
} overlay;

typedef struct {
    int64_t offset, length; // the old bytes follow
} undo_record;

typedef struct {
    const char *file;
    long countdown;
} plan;

static sqlite3_vfs *real_vfs, vfs;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; // guards the plans
static plan reads = {"disk.read", 0}, writes = {"disk.write", 0}, syncs = {"disk.sync", 0},
            cuts = {"disk.cut", 0}, commits = {"disk.commit", 0};

static overlay *overlay_of(sqlite3_file *file) {
    return (overlay *)((char *)file + real_vfs->szOsFile);
}

static bool ordered(const char *name) {
    return access(name, F_OK) == 0;
}

static bool strikes(plan *p) {
    FILE *order = fopen(p->file, "re");
    if (order) {
        char number[32];
        if (!fgets(number, sizeof number, order))
            abort();
        p->countdown = strtol(number, NULL, 10);
        fclose(order);
        unlink(p->file);
    }
    if (--p->countdown != 0)
        return false;
    fprintf(stderr, "faulty disk: %s\n", strchr(p->file, '.') + 1);
    return true;
}

// The file starts with the length of its whole records, since a kill can leave half of one.
static void save_old_bytes(sqlite3_file *file, int length, int64_t offset) {
    overlay *o = overlay_of(file);
    int64_t used = 0, size = (int64_t)sizeof(undo_record) + length;
    undo_record *record = malloc((size_t)size);
    *record = (undo_record){offset, length};
    o->real->xRead(file, record + 1, length, offset); // zeros past the end
    if (pread(o->undo, &used, sizeof used, 0) < 0 ||
        pwrite(o->undo, record, (size_t)size, (int64_t)sizeof used + used) != size)
        abort();
    used += size;
    if (pwrite(o->undo, &used, sizeof used, 0) < 0)
        abort();
    free(record);
}

static int faulty_read(sqlite3_file *file, void *data, int length, sqlite3_int64 offset) {
    pthread_mutex_lock(&lock);
    bool failing = strikes(&reads);
    pthread_mutex_unlock(&lock);
    return failing ? SQLITE_IOERR_READ : overlay_of(file)->real->xRead(file, data, length, offset);
}

static int faulty_write(sqlite3_file *file, const void *data, int length, sqlite3_int64 offset) {
    overlay *o = overlay_of(file);
    sqlite3_int64 size = 0;
    o->real->xFileSize(file, &size);
    if (ordered("disk.nowrite") || (offset + length > size && ordered("disk.full")))
        return SQLITE_FULL;
    pthread_mutex_lock(&lock);
    bool failing = strikes(&writes) || (o->is_wal && strikes(&commits));
    flock(o->undo, LOCK_EX);
    save_old_bytes(file, length, offset);
    int result = o->real->xWrite(file, data, failing ? length / 2 : length, offset);
    flock(o->undo, LOCK_UN);
    pthread_mutex_unlock(&lock);
    return failing ? SQLITE_IOERR_WRITE : result;
}

static int faulty_sync(sqlite3_file *file, int flags) {
    (void)flags;
    pthread_mutex_lock(&lock);
    if (strikes(&cuts)) {
        usleep(LAST_SYNC_US);
        raise(SIGKILL);
    }
    usleep(SYNC_US);
    int undo = overlay_of(file)->undo;
    flock(undo, LOCK_EX);
    bool synced = !strikes(&syncs) && ftruncate(undo, 0) == 0;
    flock(undo, LOCK_UN);
    pthread_mutex_unlock(&lock);
    return synced ? SQLITE_OK : SQLITE_IOERR_FSYNC;
}

static const volatile uint32_t *unlucky_index(sqlite3_file *file) {
    volatile void *page = NULL;
    if (ordered("disk.unlucky"))
        overlay_of(file)->real->xShmMap(file, 0, INDEX_PAGE_BYTES, false, &page);
    return page;
}

static bool is_all_copied(const volatile uint32_t *index) {
    return index[LAST_FRAME] && index[FRAMES_COPIED] == index[LAST_FRAME];
}

// An unlucky checkpoint starts just as another has copied the whole WAL...
static int faulty_lock(sqlite3_file *file, int offset, int count, int flags) {
    overlay *o = overlay_of(file);
    bool taking = offset == CHECKPOINT_LOCK && (flags & SQLITE_SHM_LOCK);
    const volatile uint32_t *index = taking ? unlucky_index(file) : NULL;
    for (int look = 0; index && look < LOOKS; look++) {
        if (is_all_copied(index) && o->real->xShmLock(file, offset, count, flags) == SQLITE_OK) {
            o->checkpointing = true;
            return SQLITE_OK;
        }
        usleep(LOOK_US);
    }
    o->checkpointing = o->checkpointing && offset != CHECKPOINT_LOCK;
    return o->real->xShmLock(file, offset, count, flags);
}

// ...and, having read the index's header, it stands still until a writer has begun the WAL anew.
static int faulty_unfetch(sqlite3_file *file, sqlite3_int64 offset, void *page) {
    overlay *o = overlay_of(file);
    const volatile uint32_t *index = o->checkpointing ? unlucky_index(file) : NULL;
    uint32_t salt = index ? index[SALT] : 0;
    for (int look = 0; index && look < LOOKS && (index[SALT] == salt || !index[LAST_FRAME]); look++)
        usleep(LOOK_US);
    return o->real->xUnfetch(file, offset, page);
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
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s.unsynced", name);
    overlay *o = overlay_of(file);
    *o = (overlay){*file->pMethods, file->pMethods, open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600),
                   false, flags & SQLITE_OPEN_WAL};
    o->methods.xRead = faulty_read;
    o->methods.xWrite = faulty_write;
    o->methods.xSync = faulty_sync;
    o->methods.xShmLock = faulty_lock;
    o->methods.xUnfetch = faulty_unfetch;
    o->methods.xFileControl = faulty_control;
    o->methods.xClose = faulty_close;
    file->pMethods = &o->methods;
    return SQLITE_OK;
}

static int faulty_delete(sqlite3_vfs *self, const char *name, int sync_directory) {
    (void)self;
    int result = real_vfs->xDelete(real_vfs, name, sync_directory);
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s.unsynced", name);
    unlink(path);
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
