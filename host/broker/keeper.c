#include "broker/keeper.h"

#include "base/clock.h"
#include "base/log.h"
#include "broker/census.h"
#include "broker/commit.h"
#include "broker/pending.h"
#include "broker/queue.h"
#include "broker/timer.h"
#include "broker/view.h"
#include "store/vfs.h"

#include <malloc.h>

// While there is traffic it wakes on a tick, so that no arrival has to spend a system call on it.
#define TICK_NS NS_PER_MS
#define TICKING_FOR_NS (50 * NS_PER_MS)
#define IDLE_SLEEP_MS 250
// A handler that has promised to commit gets this long past the deadline to do so.
#define GRACE_NS NS_PER_MS
#define TIDY_AFTER_NS (1000 * NS_PER_MS)
#define DISK_CHECK_MS 20
// Between the steps of long chores, so that they take a small share of the lock and the writer.
#define CHORE_PAUSE_NS (NS_PER_MS / 2)

#define CLOCK_KEY BYTES("clock")
#define CLOCK_STEP_MS 1000
#define CLOCK_SAVE_MS 10000

// The steady clock runs on from `floor_ms` if the wall clock has been set back since.
typedef struct {
    int64_t floor_ms, skew_ms;
} clock_record;

typedef struct {
    int64_t active_ns, disk_checked_ns, tidied_ns;
    int64_t last_segment_id; // when the clock was saved
    clock_record clock;
    bool halted, tending; // the store
} watch;

static bool read_clock(broker *b, clock_record *record, fault *f) {
    char *content;
    size_t size;
    *record = (clock_record){0};
    if (!ledger_read_value(b->ledger, CLOCK_KEY, &content, &size, f))
        return false;
    if (size == sizeof *record)
        memcpy(record, content, size);
    free(content);
    return true;
}

bool keeper_restore_clock(broker *b, fault *f) {
    clock_record record;
    if (!read_clock(b, &record, f))
        return false;
    int64_t now_ms = clock_wall_ms() + record.skew_ms;
    clock_set_steady(now_ms > record.floor_ms ? now_ms : record.floor_ms);
    return true;
}

// Saves it when the wall clock has stepped, and now and then while deadlines are being stored.
static void watch_clock(broker *b, watch *w, int64_t now_ms) {
    clock_record record = {now_ms, now_ms - clock_wall_ms()};
    bool stepped = llabs(record.skew_ms - w->clock.skew_ms) > CLOCK_STEP_MS;
    if (!stepped && (now_ms - w->clock.floor_ms < CLOCK_SAVE_MS ||
                     b->last_segment_id == w->last_segment_id || timer_next_ms(b) == INT64_MAX))
        return;
    if (!stepped)
        record.skew_ms = w->clock.skew_ms;
    w->last_segment_id = b->last_segment_id;
    broker_unlock(b);
    fault f;
    if (broker_remember(b, NULL, &(remembered){CLOCK_KEY, {(char *)&record, sizeof record}}, 1, &f))
        w->clock = record;
    broker_lock(b);
}

// Returns how many bytes of the reserve are missing.
static uint64_t watch_disk(broker *b) {
    bool spilling = vfs_spilling();
    bool tight = store_room(b->store, NULL) < b->disk_reserve_bytes;
    uint64_t room_bytes = tight ? store_room(b->store, ledger_reader(b->ledger)) : UINT64_MAX;
    // One huge statement is judged by what it leaves behind.
    spilling |= vfs_spilling();
    bool low = room_bytes < b->disk_reserve_bytes && (b->disk_low || !spilling);
    if (low && !b->disk_low)
        log_error("the database's disk is nearly full, so producers are refused");
    else if (b->disk_low && !low)
        log_info("the database's disk has room again");
    b->disk_low = low;
    scratch_spare_disk(b->scratch, tight);
    return low ? b->disk_reserve_bytes - room_bytes : 0;
}

// A halted store is a stall that never ends: producers are refused, and nothing is delivered.
static void watch_store(broker *b, watch *w) {
    uint64_t missing_bytes = w->halted ? 0 : watch_disk(b);
    fault f;
    broker_unlock(b);
    w->halted = !store_check_files(b->store, &f);
    if (w->halted) {
        broker_lock(b);
        b->failing = true; // the store has logged it
        pending_stall(b, &f);
        broker_unlock(b);
    }
    w->tending = store_tend(b->store, missing_bytes);
    broker_lock(b);
}

// The allocator keeps what a burst needed unless it is asked to give it back.
static void tidy_memory(broker *b, watch *w, int64_t now_ns) {
    if (w->tidied_ns > w->active_ns || now_ns - w->active_ns < TIDY_AFTER_NS)
        return;
    w->tidied_ns = now_ns;
    broker_unlock(b);
    malloc_trim(0);
    broker_lock(b);
}

static void end_stall(broker *b) {
    b->stalled_until_ns = 0;
    for (queue *q = b->by_name; q; q = q->by_name.next)
        view_wake(q);
}

static bool commit_wanted(broker *b, int64_t now_ns) {
    if (!b->pending_since_ns)
        return false;
    if (b->stalled_until_ns && !b->awaited)
        return false;
    if (b->promised)
        return broker_overdue(b, now_ns - GRACE_NS);
    return b->awaited || now_ns - b->pending_since_ns >= COMMIT_WITHIN_NS;
}

// Returns whether there is more to do.
static bool do_chores(broker *b, int64_t now_ms) {
    bool erasing = b->dropped.count && queue_next_to_erase(b);
    bool write = timer_step(b, now_ms) || erasing || dedup_dirty(b->dedup, now_ms);
    // Under traffic the upkeep rides on the next commit, which is never far off.
    if (write && b->promised)
        pending_note(b);
    if (write && !b->promised) {
        broker_unlock(b);
        commit_upkeep(b);
        broker_lock(b);
    }
    bool counting = census_step(b);
    return scratch_sweep(b->scratch) || counting || write;
}

static int64_t sleep_ns(broker *b, const watch *w, int64_t now_ns, int64_t now_ms) {
    b->keeper_ticking = now_ns - w->active_ns < TICKING_FOR_NS;
    if (b->keeper_ticking)
        return TICK_NS;
    if (w->tending)
        return DISK_CHECK_MS * NS_PER_MS;
    if (w->halted)
        return IDLE_SLEEP_MS * NS_PER_MS;
    if (b->stalled_until_ns)
        return b->stalled_until_ns - now_ns;
    int64_t due_in_ms = timer_next_ms(b) - now_ms;
    return (due_in_ms < IDLE_SLEEP_MS ? due_in_ms : IDLE_SLEEP_MS) * NS_PER_MS;
}

static void *keep(void *user) {
    broker *b = user;
    watch w = {0};
    fault ignored;
    broker_lock(b);
    read_clock(b, &w.clock, &ignored);
    int64_t seen_segment_id = b->last_segment_id;
    while (!b->closing) {
        int64_t now_ns = clock_monotonic_ns(), now_ms = clock_steady_ms();
        if (b->pending_since_ns || b->last_segment_id != seen_segment_id)
            w.active_ns = now_ns;
        seen_segment_id = b->last_segment_id;
        b->keeper_ticking = true; // awake, so nobody need signal
        if (now_ns - w.disk_checked_ns >= DISK_CHECK_MS * NS_PER_MS) {
            w.disk_checked_ns = now_ns;
            watch_store(b, &w);
        }
        if (b->stalled_until_ns && now_ns >= b->stalled_until_ns && !w.halted)
            end_stall(b);
        if (commit_wanted(b, now_ns)) {
            broker_unlock(b);
            broker_commit(b);
            broker_lock(b);
        }
        tidy_memory(b, &w, now_ns);
        bool more = false;
        if (!b->stalled_until_ns) {
            watch_clock(b, &w, now_ms);
            more = do_chores(b, now_ms);
        }
        now_ns = clock_monotonic_ns();
        if (b->pending_since_ns)
            w.active_ns = now_ns;
        if (!commit_wanted(b, now_ns) && !b->closing)
            clock_wait_until(&b->keeper_wake, &b->lock,
                             now_ns + (more ? CHORE_PAUSE_NS : sleep_ns(b, &w, now_ns, now_ms)));
    }
    broker_unlock(b);
    return NULL;
}

bool keeper_start(broker *b, fault *f) {
    watch_disk(b);
    int error = pthread_create(&b->keeper, NULL, keep, b);
    b->keeper_started = error == 0;
    if (error)
        return fault_set(f, FAULT_SYSTEM, "cannot start a thread: %s", strerror(error));
    pthread_setname_np(b->keeper, "keeper");
    return true;
}

void keeper_stop(broker *b) {
    broker_lock(b);
    b->closing = true;
    pthread_cond_signal(&b->keeper_wake);
    broker_unlock(b);
    if (b->keeper_started)
        pthread_join(b->keeper, NULL);
}

void broker_advance(broker *b, int64_t by_ms) {
    clock_advance(by_ms);
    for (bool due = true; due;) {
        commit_upkeep(b);
        broker_lock(b);
        int64_t now_ms = clock_steady_ms();
        b->next_sweep_ms = 0;
        due = !b->stalled_until_ns && (timer_step(b, now_ms) || b->due_ms[TIMER_RETRY] <= now_ms);
        broker_unlock(b);
    }
}
