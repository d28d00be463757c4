#include "store/checkpoint.h"

#include "base/clock.h"
#include "base/lock.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/restart.h"
#include "base/thread.h"
#include "store/litestream.h"
#include "store/vfs.h"

#include <stdatomic.h>
#include <sys/param.h>

#define LARGE_COMMIT_FRAMES 24
#define LARGE_WAL_FRAMES 7000
#define PASS_EVERY_FRAMES 600
#define OVERGROWN_FRAMES (WAL_LIMIT_BYTES / 4096)

// While the WAL is being emptied.
#define PASS_EVERY_NS (100 * NS_PER_MS)
#define CATCH_UP_COPIES 4
// Overlapping readers need a pause of twice their length. It doubles each time that it fails.
#define SHORTEST_PAUSE_NS (125 * NS_PER_MS)
#define LONGEST_PAUSE_NS (1000 * NS_PER_MS)
#define REST_PER_PAUSE 4
#define REST_AFTER_LONGEST_NS (60000 * NS_PER_MS)

// While Litestream runs. By default its rounds are a second apart.
#define FOLLOWED_FRAMES (4 * OVERGROWN_FRAMES)
#define FOLLOWED_PAUSE_NS (3000 * NS_PER_MS)

// What is known of the WAL since it last started again.
typedef struct {
    uint64_t salt;
    int frames, passed_frames; // its length: after the last commit, and at the last pass
    bool finished;             // the writer has tried to copy all of it
    bool litestream_had_turn;
    // The rest is for emptying it.
    bool gate_shut, pass_made, readers_move;
    uint32_t copied, next_shut_frames;
    int64_t next_pass_ns;
} generation;

struct checkpointer {
    sqlite3 *writer, *second;
    vfs_file *file; // the writer's
    read_gate *gate;
    wal_pin *pin;
    pthread_t thread;
    bool running;
    _Atomic int64_t emptying_since_ns;
    atomic_int failure;

    // These belong to whoever holds the writer.
    generation wal;
    int64_t pause_ns, next_pause_ns;

    ranked_lock lock; // guards the rest
    pthread_cond_t changed;
    bool passing, closing;
};

// Pages that count as copied may never reach the disk. A start copies them all again.
static _Noreturn void restart_after_failed_sync(void) {
    log_error("restarting, because the database file could not be synced");
    restart_now();
}

// Returns whether it did all that `mode` asks. A failure leaves the pages in the WAL.
static bool copy_pages(checkpointer *c, sqlite3 *db, int mode) {
    int frames = 0, copied = 0;
    int result = sqlite3_wal_checkpoint_v2(db, "main", mode, &frames, &copied);
    if (result == SQLITE_IOERR_FSYNC)
        restart_after_failed_sync();
    if ((result & 0xFF) != SQLITE_BUSY && atomic_exchange(&c->failure, result) == SQLITE_OK &&
        result != SQLITE_OK)
        log_warn("the WAL cannot be copied into the database for now: %s", sqlite3_errstr(result));
    return result == SQLITE_OK && copied == frames;
}

// SQLite syncs the database only when a checkpoint reaches the WAL's end. Syncing
// now leaves little for that sync, which holds up the writer. Returns how many frames it copied.
static int64_t copy_and_sync(checkpointer *c) {
    vfs_file *file = vfs_file_of(c->second);
    int64_t before = vfs_index(file).copied;
    copy_pages(c, c->second, SQLITE_CHECKPOINT_PASSIVE);
    int64_t copied = vfs_index(file).copied - before;
    sqlite3_file *database = (sqlite3_file *)file;
    if (copied && database->pMethods->xSync(database, SQLITE_SYNC_NORMAL) != SQLITE_OK)
        restart_after_failed_sync();
    return copied;
}

// Much is committed during a long copy, and the writer should not be left with that.
static void make_pass(checkpointer *c) {
    for (int left = c->emptying_since_ns ? CATCH_UP_COPIES : 1; left > 0; left--)
        if (copy_and_sync(c) < PASS_EVERY_FRAMES)
            return;
}

static void *make_passes(void *user) {
    checkpointer *c = user;
    lock_take(&c->lock);
    while (!c->closing) {
        if (!c->passing) {
            lock_wait(&c->changed, &c->lock);
            continue;
        }
        lock_drop(&c->lock);
        make_pass(c);
        lock_take(&c->lock);
        c->passing = false;
        pthread_cond_broadcast(&c->changed);
    }
    lock_drop(&c->lock);
    return NULL;
}

static void ask_for_pass(checkpointer *c) {
    lock_take(&c->lock);
    if (!c->passing) {
        c->passing = true;
        c->wal.passed_frames = c->wal.frames;
        pthread_cond_broadcast(&c->changed);
    }
    lock_drop(&c->lock);
}

static bool is_passing(checkpointer *c) {
    lock_take(&c->lock);
    bool passing = c->passing;
    lock_drop(&c->lock);
    return passing;
}

static void finish(checkpointer *c) {
    lock_take(&c->lock);
    while (c->passing)
        lock_wait(&c->changed, &c->lock);
    lock_drop(&c->lock);
    copy_pages(c, c->writer, SQLITE_CHECKPOINT_PASSIVE);
    c->wal.finished = true;
}

static void set_gate(checkpointer *c, bool shut) {
    if (c->wal.gate_shut != shut)
        read_gate_set_shut(c->gate, shut);
    c->wal.gate_shut = shut;
}

static wal_index follow_wal(checkpointer *c) {
    wal_index index = vfs_index(c->file);
    if (index.header.salt != c->wal.salt) {
        set_gate(c, false);
        c->wal = (generation){.salt = index.header.salt};
        c->emptying_since_ns = 0;
    }
    return index;
}

// With no commits, the readers of older states end, and then the WAL can be copied whole. Readers
// that begin after that don't use it, so it is free once those from in between have ended too.
static void pause_for_readers(checkpointer *c) {
    int64_t began_ns = clock_monotonic_ns(), paused_ns = 0;
    bool emptied = false;
    while (!emptied && paused_ns < c->pause_ns) {
        emptied = copy_pages(c, c->writer, SQLITE_CHECKPOINT_TRUNCATE);
        if (!emptied)
            clock_sleep_ns(NS_PER_MS);
        paused_ns = clock_monotonic_ns() - began_ns;
    }
    bool in_vain = !emptied && c->pause_ns == LONGEST_PAUSE_NS;
    c->next_pause_ns =
        began_ns + paused_ns + (in_vain ? REST_AFTER_LONGEST_NS : REST_PER_PAUSE * paused_ns);
    c->pause_ns = MIN(MAX(2 * paused_ns, SHORTEST_PAUSE_NS), LONGEST_PAUSE_NS);
    c->wal.readers_move = false;
}

// One transaction that stays open stops the copying at one frame, and no pause would help.
static void try_to_truncate(checkpointer *c, const wal_index *index, int64_t now_ns) {
    generation *wal = &c->wal;
    wal->readers_move |= index->copied > wal->copied;
    wal->copied = MAX(wal->copied, index->copied);
    if (wal->readers_move && now_ns >= c->next_pause_ns && !read_gate_has_slow_reads(c->gate))
        pause_for_readers(c);
    else if (index->header.frames - index->copied < PASS_EVERY_FRAMES)
        copy_pages(c, c->writer, SQLITE_CHECKPOINT_TRUNCATE);
}

// Litestream's own commits, one to a round, need not have been copied.
static litestream_progress give_way_to_litestream(checkpointer *c, wal_header header) {
    if (!c->pin->wanted)
        return LITESTREAM_CAUGHT_UP;
    header.frames = (uint32_t)c->wal.frames;
    litestream_progress progress = litestream_progress_in(c->pin->guard, &header);
    if (progress == LITESTREAM_CAUGHT_UP)
        wal_pin_give_way(c->pin);
    return progress;
}

static void pause_for_litestream(checkpointer *c, const wal_header *header) {
    int64_t deadline_ns = clock_monotonic_ns() + FOLLOWED_PAUSE_NS;
    while (clock_monotonic_ns() < deadline_ns &&
           give_way_to_litestream(c, *header) != LITESTREAM_UNAWARE &&
           vfs_index(c->file).header.salt == header->salt)
        clock_sleep_ns(NS_PER_MS);
    c->wal.litestream_had_turn = true;
    follow_wal(c);
}

// Returns whether the WAL is Litestream's to empty. It has one pause in which to do so.
static bool leave_to_litestream(checkpointer *c, const wal_header *header) {
    if (!c->pin->followed || c->wal.litestream_had_turn)
        return false;
    set_gate(c, false);
    c->emptying_since_ns = 0;
    if (header->frames >= FOLLOWED_FRAMES)
        pause_for_litestream(c, header);
    return true;
}

// Each round is a pass by the thread and then a try by the writer. The first round waits for the
// host's slow reads, and so does one for each WAL_LIMIT_BYTES that the WAL grows after that.
bool checkpoint_empty_wal(checkpointer *c) {
    wal_index index = follow_wal(c);
    if (leave_to_litestream(c, &index.header)) {
        give_way_to_litestream(c, vfs_index(c->file).header);
        return false;
    }
    generation *wal = &c->wal;
    int64_t now_ns = clock_monotonic_ns();
    if (!c->emptying_since_ns) {
        c->emptying_since_ns = now_ns;
        wal->copied = index.copied;
    }
    if (!wal->pass_made && index.header.frames >= wal->next_shut_frames)
        set_gate(c, true);
    if (is_passing(c) || (wal->gate_shut && !wal->pass_made && read_gate_has_slow_reads(c->gate)))
        return true;
    if (!wal->pass_made) {
        wal->pass_made = now_ns >= wal->next_pass_ns;
        if (wal->pass_made)
            ask_for_pass(c);
        return wal->pass_made || wal->gate_shut;
    }
    index = vfs_index(c->file);
    try_to_truncate(c, &index, now_ns);
    if (wal->gate_shut)
        wal->next_shut_frames = index.header.frames + OVERGROWN_FRAMES;
    set_gate(c, false);
    wal->pass_made = false;
    wal->next_pass_ns = clock_monotonic_ns() + PASS_EVERY_NS;
    follow_wal(c);
    return false;
}

static int after_commit(void *user, sqlite3 *db, const char *schema, int frames) {
    (void)db, (void)schema;
    checkpointer *c = user;
    generation *wal = &c->wal;
    wal_index index = follow_wal(c);
    bool large = frames - wal->frames >= LARGE_COMMIT_FRAMES;
    wal->frames = frames;
    if (leave_to_litestream(c, &index.header))
        return SQLITE_OK;
    if (c->emptying_since_ns || (wal->finished && frames >= OVERGROWN_FRAMES))
        checkpoint_empty_wal(c);
    else if (frames >= (large || wal->passed_frames ? LARGE_WAL_FRAMES : SMALL_WAL_FRAMES))
        finish(c);
    else if (large && frames - wal->passed_frames >= PASS_EVERY_FRAMES)
        ask_for_pass(c);
    return SQLITE_OK;
}

int64_t checkpoint_emptying_ns(const checkpointer *c) {
    int64_t since_ns = c->emptying_since_ns;
    return since_ns ? MAX(clock_monotonic_ns() - since_ns, 1) : 0;
}

const char *checkpoint_failure(const checkpointer *c) {
    int failure = c->failure;
    return failure == SQLITE_OK ? NULL : sqlite3_errstr(failure);
}

checkpointer *checkpoint_attach(sqlite3 *writer, sqlite3 *second, read_gate *gate, wal_pin *pin,
                                fault *f) {
    checkpointer *c = NEW(checkpointer);
    *c = (checkpointer){.writer = writer,
                        .second = second,
                        .file = vfs_file_of(writer),
                        .gate = gate,
                        .pin = pin,
                        .pause_ns = SHORTEST_PAUSE_NS,
                        .lock = RANKED_LOCK(LOCK_LEAF),
                        .changed = PTHREAD_COND_INITIALIZER};
    c->running = thread_start(THREAD_CHECKPOINT, make_passes, c, &c->thread, f);
    if (!c->running) {
        checkpoint_detach(c);
        return NULL;
    }
    sqlite3_wal_hook(writer, after_commit, c);
    return c;
}

void checkpoint_stop(checkpointer *c) {
    if (!c->running)
        return;
    c->running = false;
    lock_take(&c->lock);
    c->closing = true;
    pthread_cond_broadcast(&c->changed);
    lock_drop(&c->lock);
    pthread_join(c->thread, NULL);
    read_gate_set_shut(c->gate, false);
}

// A restart would close the descriptors that may be all that is left of the data.
bool checkpoint_everything(checkpointer *c) {
    int frames = 0, copied = 0;
    return sqlite3_wal_checkpoint_v2(c->second, "main", SQLITE_CHECKPOINT_PASSIVE, &frames,
                                     &copied) == SQLITE_OK &&
           frames >= 0 && copied == frames;
}

void checkpoint_detach(checkpointer *c) {
    if (!c)
        return;
    sqlite3_wal_hook(c->writer, NULL, NULL);
    checkpoint_stop(c);
    sqlite3_close(c->second);
    free(c);
}
