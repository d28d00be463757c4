#include "store/vfs.h"

#include "store/wal_buffer.h"
#include "store/wal_lock.h"

#include <pthread.h>
#include <stdatomic.h>
#include <sys/param.h>

// A WAL that is longer than this at the start may end in a killed host's large transaction.
#define USUAL_WAL_BYTES (4 << 20)
#define TAIL_BYTES (1 << 20)

struct vfs_file {
    sqlite3_file base;
    vfs_file *partner; // a database's WAL, or a WAL's database

    // A database's.
    wal_locks locks;

    // A WAL's.
    wal_buffer buffer;
    bool committing, written; // `written` is since the write lock was taken
    sqlite3_int64 reach;      // how far those writes went
    sqlite3_int64 size;       // what the file's is known to be at least, until that lock is dropped
    sqlite3_int64 kept; // how far commits have filled the file. The next ones will want that space

    sqlite3_file real[]; // the default VFS's file
};

static sqlite3_vfs vfs, *real_vfs;
static _Thread_local io_tally tally;
// A temporary file does not know its connection, but only a writer makes any through this VFS.
static atomic_bool spilling;

#define REAL(file) (((vfs_file *)(file))->real)
#define PASS_ON(file, method, ...) REAL(file)->pMethods->method(REAL(file), ##__VA_ARGS__)

static int count_write(int result, int length) {
    if (result == SQLITE_OK)
        tally.written_bytes += (uint64_t)length;
    else
        tally.failed_writes++;
    return result;
}

// A write that fails here is reported as the write that it is.
#define PASS_ON_AFTER_FLUSH(file, ...)                                                             \
    int flushed = count_write(wal_buffer_flush(&((vfs_file *)(file))->buffer, REAL(file)), 0);     \
    return flushed == SQLITE_OK ? PASS_ON(file, __VA_ARGS__) : flushed

static int close_file(sqlite3_file *file) {
    vfs_file *self = (vfs_file *)file;
    if (self->partner)
        self->partner->partner = NULL;
    wal_buffer_free(&self->buffer);
    return PASS_ON(file, xClose);
}

static int read_file(sqlite3_file *file, void *data, int length, sqlite3_int64 offset) {
    PASS_ON_AFTER_FLUSH(file, xRead, data, length, offset);
}

static int write_file(sqlite3_file *file, const void *data, int length, sqlite3_int64 offset) {
    return count_write(PASS_ON(file, xWrite, data, length, offset), length);
}

static int spill(sqlite3_file *file, const void *data, int length, sqlite3_int64 offset) {
    spilling = true;
    return write_file(file, data, length, offset);
}

// By how much the WAL's file should be longer than its frames: see litestream.h.
static sqlite3_int64 tail_bytes(const vfs_file *wal) {
    const wal_pin *pin = wal->partner->locks.pin;
    return pin && pin->followed ? TAIL_BYTES : 0;
}

// The tail is a hole, and takes no room.
static void keep_tail(vfs_file *wal) {
    if (!tail_bytes(wal) || wal->reach < wal->size ||
        PASS_ON(wal, xFileSize, &wal->size) != SQLITE_OK || wal->reach < wal->size)
        return;
    wal->size = wal->reach + TAIL_BYTES;
    PASS_ON(wal, xTruncate, wal->size);
}

static int write_wal(sqlite3_file *file, const void *data, int length, sqlite3_int64 offset) {
    vfs_file *wal = (vfs_file *)file;
    wal->written = true;
    wal->reach = MAX(wal->reach, offset + length);
    keep_tail(wal);
    if (wal->committing)
        return count_write(wal_buffer_write(&wal->buffer, wal->real, data, length, offset), length);
    return spill(file, data, length, offset);
}

static int truncate_file(sqlite3_file *file, sqlite3_int64 size) {
    vfs_file *self = (vfs_file *)file;
    self->kept = MIN(self->kept, size);
    self->size = 0;
    PASS_ON_AFTER_FLUSH(file, xTruncate, size);
}

static int sync_file(sqlite3_file *file, int flags) {
    PASS_ON_AFTER_FLUSH(file, xSync, flags);
}

static int measure_file(sqlite3_file *file, sqlite3_int64 *size) {
    PASS_ON_AFTER_FLUSH(file, xFileSize, size);
}

static int lock_file(sqlite3_file *file, int level) {
    return PASS_ON(file, xLock, level);
}

static int unlock_file(sqlite3_file *file, int level) {
    return PASS_ON(file, xUnlock, level);
}

static int check_reserved_lock(sqlite3_file *file, int *reserved) {
    return PASS_ON(file, xCheckReservedLock, reserved);
}

static int control_file(sqlite3_file *file, int operation, void *argument) {
    return PASS_ON(file, xFileControl, operation, argument);
}

static int sector_size(sqlite3_file *file) {
    return PASS_ON(file, xSectorSize);
}

static int device_characteristics(sqlite3_file *file) {
    return PASS_ON(file, xDeviceCharacteristics);
}

static int map_index(sqlite3_file *file, int region, int size, int extend, volatile void **out) {
    return PASS_ON(file, xShmMap, region, size, extend, out);
}

// This also keeps a WAL that has restarted from being cut short before it has its new header:
// recovery would apply the first part of the old one.
static void keep_committed_frames(vfs_file *database) {
    const wal_index *index = wal_lock_index(database->real);
    if (index && database->partner)
        database->partner->kept = MAX(database->partner->kept, wal_end(&index->header));
}

// The write lock is still held, so nobody has a use for what lies past the last commit. If this
// fails, the space comes back when the WAL is next emptied.
static void trim_wal(vfs_file *database) {
    vfs_file *wal = database->partner;
    if (!wal || !wal->written)
        return;
    keep_committed_frames(database);
    sqlite3_int64 size = 0, wanted = wal->kept + tail_bytes(wal);
    if (wal->reach > wal->kept && PASS_ON(wal, xFileSize, &size) == SQLITE_OK && size > wanted)
        PASS_ON(wal, xTruncate, wanted);
    wal->written = false;
    wal->reach = wal->size = 0;
}

static int lock_index(sqlite3_file *file, int first, int count, int flags) {
    vfs_file *database = (vfs_file *)file;
    if (first == WAL_WRITE_LOCK && (flags & SQLITE_SHM_UNLOCK)) {
        trim_wal(database);
        spilling = false;
    }
    int result = wal_lock(&database->locks, database->real, first, count, flags);
    if (first == WAL_WRITE_LOCK && (flags & SQLITE_SHM_LOCK) && result == SQLITE_OK)
        keep_committed_frames(database);
    return result;
}

// A barrier is all that SQLite asks for. The default VFS also takes a mutex that every file shares.
static void order_index(sqlite3_file *file) {
    (void)file;
    __sync_synchronize();
}

static int unmap_index(sqlite3_file *file, int delete) {
    return PASS_ON(file, xShmUnmap, delete);
}

static int fetch_page(sqlite3_file *file, sqlite3_int64 offset, int length, void **page) {
    return PASS_ON(file, xFetch, offset, length, page);
}

static int unfetch_page(sqlite3_file *file, sqlite3_int64 offset, void *page) {
    return PASS_ON(file, xUnfetch, offset, page);
}

static const sqlite3_io_methods database_methods = {
    .iVersion = 3,
    .xClose = close_file,
    .xRead = read_file,
    .xWrite = write_file,
    .xTruncate = truncate_file,
    .xSync = sync_file,
    .xFileSize = measure_file,
    .xLock = lock_file,
    .xUnlock = unlock_file,
    .xCheckReservedLock = check_reserved_lock,
    .xFileControl = control_file,
    .xSectorSize = sector_size,
    .xDeviceCharacteristics = device_characteristics,
    .xShmMap = map_index,
    .xShmLock = lock_index,
    .xShmBarrier = order_index,
    .xShmUnmap = unmap_index,
    .xFetch = fetch_page,
    .xUnfetch = unfetch_page,
};

static sqlite3_io_methods wal_methods, other_methods;

static int open_file(sqlite3_vfs *unused, const char *name, sqlite3_file *file, int flags,
                     int *out_flags) {
    (void)unused;
    vfs_file *self = memset(file, 0, (size_t)vfs.szOsFile);
    int result = real_vfs->xOpen(real_vfs, name, self->real, flags, out_flags);
    if (!self->real->pMethods)
        return result;
    file->pMethods = flags & SQLITE_OPEN_MAIN_DB ? &database_methods
                     : flags & SQLITE_OPEN_WAL   ? &wal_methods
                                                 : &other_methods;
    if (result == SQLITE_OK && (flags & SQLITE_OPEN_WAL)) {
        self->partner = (vfs_file *)sqlite3_database_file_object(name);
        self->partner->partner = self;
        PASS_ON(file, xFileSize, &self->reach);
        self->kept = MIN(self->reach, USUAL_WAL_BYTES);
    }
    return result;
}

static void register_vfs(void) {
    other_methods = database_methods;
    other_methods.iVersion = 1; // no shared memory
    other_methods.xWrite = spill;
    wal_methods = other_methods;
    wal_methods.xWrite = write_wal;
    real_vfs = sqlite3_vfs_find(NULL);
    vfs = *real_vfs;
    vfs.zName = "moonbean";
    vfs.szOsFile += (int)sizeof(vfs_file);
    vfs.xOpen = open_file;
    sqlite3_vfs_register(&vfs, false);
}

io_tally vfs_tally(void) {
    return tally;
}

const char *vfs_name(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, register_vfs);
    return vfs.zName;
}

vfs_file *vfs_file_of(sqlite3 *db) {
    vfs_file *database = NULL;
    sqlite3_file_control(db, "main", SQLITE_FCNTL_FILE_POINTER, &database);
    return database;
}

void vfs_set_pin(vfs_file *database, wal_pin *pin) {
    database->locks.pin = pin;
}

void vfs_set_committing(vfs_file *database, bool committing) {
    database->partner->committing = committing;
    wal_buffer_discard(&database->partner->buffer);
}

wal_index vfs_index(vfs_file *database) {
    const uint32_t *shared = (const uint32_t *)wal_lock_index(database->real);
    wal_index copy = {0};
    for (size_t i = 0; i < sizeof copy / sizeof *shared; i++)
        ((uint32_t *)&copy)[i] = __atomic_load_n(&shared[i], __ATOMIC_RELAXED);
    return copy;
}

bool vfs_spilling(void) {
    return spilling;
}
