#include "store/wal_pin.h"

#include "base/clock.h"
#include "store/litestream.h"

#include <fcntl.h>
#include <stddef.h>
#include <unistd.h>

#define PINNED_READER (WAL_READ_LOCKS - 1)
#define NO_MARK UINT32_MAX
// A commit beside a checkpoint holds the same two locks, but not for as long as this.
#define WAITING_NS (10 * NS_PER_MS)
// SQLite polls for a lock at worst every 100 ms.
#define YIELD_MS 150

static bool set_lock(const wal_pin *p, short type) {
    struct flock lock = {.l_type = type,
                         .l_start =
                             offsetof(wal_index, locks) + WAL_FIRST_READ_LOCK + PINNED_READER,
                         .l_len = 1};
    return fcntl(p->guard->fds[FILE_INDEX], F_OFD_SETLK, &lock) == 0;
}

static void drop(wal_pin *p) {
    set_lock(p, F_UNLCK);
    p->held = false;
}

static void take(wal_pin *p) {
    uint32_t mark = NO_MARK;
    if (!set_lock(p, F_WRLCK))
        return;
    off_t offset = offsetof(wal_index, read_marks) + PINNED_READER * sizeof mark;
    p->held = pwrite(p->guard->fds[FILE_INDEX], &mark, sizeof mark, offset) == sizeof mark &&
              set_lock(p, F_RDLCK);
    if (!p->held)
        drop(p);
}

void wal_pin_take(wal_pin *p) {
    if (p->held)
        return;
    lock_take(&p->lock);
    p->wanted = true;
    take(p);
    lock_drop(&p->lock);
}

void wal_pin_drop(wal_pin *p) {
    lock_take(&p->lock);
    drop(p);
    lock_drop(&p->lock);
}

void wal_pin_give_way(wal_pin *p) {
    lock_take(&p->lock);
    p->wanted = false;
    drop(p);
    lock_drop(&p->lock);
}

// Whether one other program has the locks of a checkpoint that has copied all and waits to restart.
static bool restart_waits(const wal_pin *p, uint32_t frames) {
    pid_t checkpointer = guard_find_holder(p->guard, WAL_CHECKPOINT_LOCK, 1);
    if (!checkpointer || guard_find_holder(p->guard, WAL_WRITE_LOCK, 1) != checkpointer)
        return false;
    wal_index index = guard_read_index(p->guard);
    return index.header.frames == frames && index.copied == frames;
}

static void yield_to_restart(wal_pin *p, uint32_t frames) {
    clock_sleep_ns(WAITING_NS);
    lock_take(&p->lock);
    for (int waited_ms = 0; waited_ms < YIELD_MS && restart_waits(p, frames); waited_ms++) {
        drop(p);
        clock_sleep_ns(NS_PER_MS);
    }
    // A checkpoint that truncates has the lock until it has done so.
    for (int waited_ms = 0; waited_ms < YIELD_MS && (take(p), !p->held); waited_ms++)
        clock_sleep_ns(NS_PER_MS);
    lock_drop(&p->lock);
}

void wal_pin_tend(wal_pin *p) {
    p->followed = litestream_follows(p->guard);
    if (!p->wanted)
        return;
    wal_index index = guard_read_index(p->guard);
    if (!index.header.ready)
        return;
    // Recovery of a damaged index cannot clear the mark of a lock that is held.
    if (p->held && index.read_marks[PINNED_READER] != NO_MARK)
        wal_pin_drop(p);
    wal_pin_take(p);
    if (p->held && restart_waits(p, index.header.frames))
        yield_to_restart(p, index.header.frames);
}
