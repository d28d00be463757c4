#include "broker/commit/housekeeper.h"

#include "base/thread.h"
#include "broker/agenda.h"
#include "broker/commit/commit.h"
#include "broker/delivery/cursor.h"
#include "broker/delivery/gates.h"
#include "broker/delivery/unmatched.h"
#include "broker/health.h"
#include "broker/queues/catalog.h"
#include "broker/queues/packer.h"
#include "store/reader.h"
#include "store/scratch.h"
#include "store/vfs.h"

#include <malloc.h>
#include <sys/param.h>

// While there is traffic it wakes on a tick, so that no arrival has to spend a system call on it.
#define TICK_NS NS_PER_MS
#define TICKING_FOR_NS (50 * NS_PER_MS)
#define IDLE_SLEEP_MS 250
#define TIDY_AFTER_NS (1000 * NS_PER_MS)
#define DISK_CHECK_NS (20 * NS_PER_MS)
// Between the steps of long chores, so that they take a small share of the lock and the writer.
#define CHORE_PAUSE_NS (NS_PER_MS / 2)

#define CLOCK_KEY BYTES("clock")
#define CLOCK_STEP_MS 1000
#define CLOCK_SAVE_MS 10000

// The steady clock runs on from `floor_ms` if the wall clock has been set back since.
typedef struct {
    int64_t floor_ms, skew_ms;
} clock_record;

typedef struct housekeeper {
    pthread_t thread;
    bool started;
    // The broker's lock guards these two.
    bool closing;
    ARRAY(int64_t) counting; // the ids of queues
    // The rest belongs to the thread.
    int64_t active_ns, disk_checked_ns, tidied_ns;
    int64_t seen_segment_id,
        saved_segment_id; // the last one: on the last round; at the clock's save
    clock_record clock;
    bool tending; // the store has more upkeep to do
} housekeeper;

housekeeper *housekeeper_open(broker *b, fault *f) {
    char *content;
    size_t size;
    if (!queue_tables_read_value(b->tables, CLOCK_KEY, &content, &size, f))
        return NULL;
    housekeeper *h = NEW(housekeeper);
    if (size == sizeof h->clock)
        memcpy(&h->clock, content, size);
    free(content);
    int64_t now_ms = clock_wall_ms() + h->clock.skew_ms;
    clock_set_steady(now_ms > h->clock.floor_ms ? now_ms : h->clock.floor_ms);
    return h;
}

// Saves it when the wall clock has stepped, and now and then while deadlines are being stored.
static void watch_clock(broker *b, housekeeper *h, int64_t now_ms) {
    clock_record record = {now_ms, now_ms - clock_wall_ms()};
    bool stepped = llabs(record.skew_ms - h->clock.skew_ms) > CLOCK_STEP_MS;
    if (!stepped &&
        (now_ms - h->clock.floor_ms < CLOCK_SAVE_MS || h->seen_segment_id == h->saved_segment_id ||
         agenda_next_due_ms(b) == INT64_MAX))
        return;
    if (!stepped)
        record.skew_ms = h->clock.skew_ms;
    h->saved_segment_id = h->seen_segment_id;
    broker_unlock(b);
    // With the writer in hand, no other thread's commit can take the value and fail unseen.
    store_acquire(b->store);
    broker_lock(b);
    agenda_put_value(b, (keyed_value){CLOCK_KEY, {(char *)&record, sizeof record}});
    broker_unlock(b);
    if (commit_now(b, &(fault){0}))
        h->clock = record;
    store_release(b->store);
    broker_lock(b);
}

// Returns how many bytes of the reserve are missing. It is called without the lock.
static uint64_t watch_disk(broker *b, bool *tight) {
    uint64_t reserve_bytes = health_reserve_bytes(b);
    bool spilling = vfs_spilling();
    *tight = store_room(b->store, NULL) < reserve_bytes;
    uint64_t room_bytes = *tight ? reader_room(b->reader) : UINT64_MAX;
    // One huge statement is judged by what it leaves behind.
    spilling |= vfs_spilling();
    bool low = room_bytes < reserve_bytes && (health_disk_low(b) || !spilling);
    health_set_disk_low(b, low);
    return low ? reserve_bytes - room_bytes : 0;
}

static void watch_store(broker *b, housekeeper *h) {
    fault lost;
    bool tight = false;
    broker_unlock(b);
    bool halted = !store_check_files(b->store, &lost);
    uint64_t missing_bytes = halted ? 0 : watch_disk(b, &tight);
    broker_lock(b);
    if (halted)
        health_halt(b, &lost);
    else
        scratch_spare_disk(b->scratch, tight);
    broker_unlock(b);
    h->tending = store_tend(b->store, missing_bytes);
    broker_lock(b);
}

// The allocator keeps what a burst needed unless it is asked to give it back.
static void tidy_memory(broker *b, housekeeper *h, int64_t now_ns) {
    if (h->tidied_ns > h->active_ns || now_ns - h->active_ns < TIDY_AFTER_NS)
        return;
    h->tidied_ns = now_ns;
    broker_unlock(b);
    malloc_trim(0);
    broker_lock(b);
}

static void end_stall(broker *b) {
    health_end_stall(b);
    for (queue *q = catalog_after(b, 0); q; q = catalog_next(q))
        cursor_wake(q);
}

void housekeeper_count_unmatched(queue *q) {
    ARRAY_PUSH(q->broker->housekeeper->counting, q->id);
    agenda_wake(q->broker);
}

static bool count_unmatched(broker *b, housekeeper *h) {
    if (!h->counting.count)
        return false;
    queue *q = catalog_find_id(b, h->counting.items[0]);
    ARRAY_REMOVE(h->counting, 0);
    if (q && unmatched_step(q))
        ARRAY_PUSH(h->counting, q->id);
    return h->counting.count > 0;
}

// Returns whether there is more to do.
static bool do_chores(broker *b, housekeeper *h) {
    int64_t now_ms = clock_steady_ms();
    watch_clock(b, h, now_ms);
    bool upkeep = commit_has_upkeep(b, now_ms);
    // Under traffic the upkeep rides on the next commit, which is never far off.
    if (upkeep && agenda_promised(b)) {
        agenda_note(b);
    } else if (upkeep) {
        broker_unlock(b);
        commit_upkeep(b);
        broker_lock(b);
    }
    bool counting = count_unmatched(b, h);
    return scratch_sweep(b->scratch) || counting || upkeep;
}

static void sleep_until_needed(broker *b, const housekeeper *h, int64_t now_ns, bool more) {
    bool ticking = more || now_ns - h->active_ns < TICKING_FOR_NS;
    int64_t stalled_until_ns = health_stalled_until_ns(b), sleep_ns = IDLE_SLEEP_MS * NS_PER_MS;
    int64_t due_in_ms = agenda_next_due_ms(b) - clock_steady_ms();
    if (ticking)
        sleep_ns = more ? CHORE_PAUSE_NS : TICK_NS;
    else if (stalled_until_ns && stalled_until_ns - now_ns < sleep_ns)
        sleep_ns = stalled_until_ns - now_ns;
    else if (!stalled_until_ns && due_in_ms < IDLE_SLEEP_MS)
        sleep_ns = due_in_ms * NS_PER_MS;
    if (h->tending && sleep_ns > DISK_CHECK_NS)
        sleep_ns = DISK_CHECK_NS;
    if (gates_alarm_ns(b) != INT64_MAX)
        sleep_ns = MIN(sleep_ns, gates_alarm_ns(b) - clock_steady_ns());
    agenda_sleep(b, now_ns + sleep_ns, ticking);
}

static void note_activity(broker *b, housekeeper *h, int64_t now_ns) {
    bool halted = health_stalled_until_ns(b) == INT64_MAX;
    if ((agenda_pending(b) && !halted) || packer_last_segment_id(b) != h->seen_segment_id)
        h->active_ns = now_ns;
    h->seen_segment_id = packer_last_segment_id(b);
}

static bool commit_wanted(broker *b, int64_t now_ns) {
    return agenda_wants_commit(b, now_ns, health_stalled_until_ns(b) != 0);
}

static void *keep_house(void *user) {
    broker *b = user;
    housekeeper *h = b->housekeeper;
    broker_lock(b);
    while (!h->closing) {
        int64_t now_ns = clock_monotonic_ns();
        gates_ring(b);
        note_activity(b, h, now_ns);
        if (now_ns - h->disk_checked_ns >= DISK_CHECK_NS) {
            h->disk_checked_ns = now_ns;
            watch_store(b, h);
        }
        if (health_stalled_until_ns(b) && now_ns >= health_stalled_until_ns(b))
            end_stall(b);
        if (commit_wanted(b, now_ns)) {
            broker_unlock(b);
            commit_pending(b);
            broker_lock(b);
        }
        tidy_memory(b, h, now_ns);
        bool more = !health_stalled_until_ns(b) && do_chores(b, h);
        now_ns = clock_monotonic_ns();
        note_activity(b, h, now_ns);
        if (!commit_wanted(b, now_ns) && !h->closing)
            sleep_until_needed(b, h, now_ns, more);
    }
    broker_unlock(b);
    return NULL;
}

bool housekeeper_start(broker *b, fault *f) {
    housekeeper *h = b->housekeeper;
    watch_disk(b, &(bool){false});
    h->seen_segment_id = packer_last_segment_id(b);
    return h->started = thread_start(THREAD_HOUSEKEEPER, keep_house, b, &h->thread, f);
}

void housekeeper_close(broker *b) {
    housekeeper *h = b->housekeeper;
    if (!h)
        return;
    broker_lock(b);
    h->closing = true;
    agenda_wake(b);
    broker_unlock(b);
    if (h->started)
        pthread_join(h->thread, NULL);
    free(h->counting.items);
    free(h);
}
