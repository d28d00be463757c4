#include "store/wal_lock.h"

#include "store/litestream.h"

#include <stddef.h>

#define INDEX_REGION_BYTES 32768
#define TAKE (SQLITE_SHM_LOCK | SQLITE_SHM_EXCLUSIVE)
#define DROP (SQLITE_SHM_UNLOCK | SQLITE_SHM_EXCLUSIVE)

wal_index *wal_lock_index(sqlite3_file *database) {
    volatile void *region = NULL;
    database->pMethods->xShmMap(database, 0, INDEX_REGION_BYTES, false, &region);
    return (wal_index *)region;
}

static uint64_t current_salt(sqlite3_file *database) {
    wal_index *index = wal_lock_index(database);
    return index ? __atomic_load_n(&index->header.salt, __ATOMIC_SEQ_CST) : 0;
}

static int set_checkpoint_lock(sqlite3_file *database, int flags) {
    return database->pMethods->xShmLock(database, WAL_CHECKPOINT_LOCK, 1, flags);
}

// Needs the checkpoint lock. Copying frames twice is harmless: recovery does the same. Returns
// whether any had counted as copied.
static bool forget_copies(wal_locks *l, sqlite3_file *database) {
    wal_index *index = wal_lock_index(database);
    l->trusts_a_wal = true;
    l->trusted_salt = current_salt(database);
    return index && __atomic_exchange_n(&index->copied, 0, __ATOMIC_SEQ_CST) != 0;
}

static int admit_writer(wal_locks *l, sqlite3_file *database) {
    if (l->trusts_a_wal && l->trusted_salt == current_salt(database))
        return SQLITE_OK;
    if (l->checkpointing) {
        forget_copies(l, database);
        return SQLITE_OK;
    }
    int result = set_checkpoint_lock(database, TAKE);
    if (result != SQLITE_OK)
        return result;
    bool forgot = forget_copies(l, database);
    set_checkpoint_lock(database, DROP);
    // The transaction has begun to read by the old count. Told to wait, it begins again.
    return forgot ? SQLITE_BUSY : SQLITE_OK;
}

static int admit_checkpoint(wal_locks *l, sqlite3_file *database) {
    l->checkpointing = true;
    l->checkpoint_salt = current_salt(database);
    if (!l->trusts_a_wal)
        forget_copies(l, database);
    return SQLITE_OK;
}

static bool is_restart(int first, int count) {
    return first == WAL_FIRST_READ_LOCK + 1 && count == WAL_READ_LOCKS - 1;
}

static int admit_restart(const wal_locks *l, sqlite3_file *database) {
    const wal_header *header = &wal_lock_index(database)->header;
    if (l->pin && litestream_progress_in(l->pin->guard, header) == LITESTREAM_BEHIND)
        return SQLITE_BUSY;
    return set_checkpoint_lock(database, TAKE);
}

// Whether SQLite may go on with the locks that it has just got.
static int admit(wal_locks *l, sqlite3_file *database, int first, int count) {
    if (first == WAL_WRITE_LOCK)
        return admit_writer(l, database);
    if (first == WAL_CHECKPOINT_LOCK && count == 1)
        return admit_checkpoint(l, database);
    // Nobody can restart the WAL while this lock is held.
    if (first == WAL_FIRST_READ_LOCK && l->checkpointing)
        return l->checkpoint_salt == current_salt(database) ? SQLITE_OK : SQLITE_BUSY;
    if (is_restart(first, count) && !l->checkpointing)
        return admit_restart(l, database);
    return SQLITE_OK;
}

static void before_drop(wal_locks *l, sqlite3_file *database, int first, int count) {
    if (first == WAL_WRITE_LOCK)
        l->trusted_salt = current_salt(database);
    else if (first == WAL_CHECKPOINT_LOCK)
        l->checkpointing = false;
    else if (is_restart(first, count) && !l->checkpointing)
        set_checkpoint_lock(database, DROP);
}

static int change_lock(wal_locks *l, sqlite3_file *database, int first, int count, int flags) {
    if (flags == DROP)
        before_drop(l, database, first, count);
    int result = database->pMethods->xShmLock(database, first, count, flags);
    if (flags != TAKE || result != SQLITE_OK)
        return result;
    result = admit(l, database, first, count);
    if (result != SQLITE_OK)
        database->pMethods->xShmLock(database, first, count, DROP);
    return result;
}

int wal_lock(wal_locks *l, sqlite3_file *database, int first, int count, int flags) {
    if (!l->pin || !(flags & SQLITE_SHM_EXCLUSIVE))
        return change_lock(l, database, first, count, flags);
    bool restarting = is_restart(first, count) && flags == TAKE;
    if (restarting)
        wal_pin_drop(l->pin);
    int result = change_lock(l, database, first, count, flags);
    if (!restarting || result != SQLITE_OK)
        wal_pin_take(l->pin);
    return result;
}
