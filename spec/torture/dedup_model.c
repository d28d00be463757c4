// Checks store/dedup.h against an array, through commits, failed commits, restarts and a moving
// clock. Usage: dedup_model DATABASE SEED IDS WINDOW, where the window counts ids.
// Prints the file's size half way and at the end.
#include "base/memory.h"
#include "store/dedup.h"

#include <assert.h>
#include <inttypes.h>
#include <stdio.h>

#define IDS_PER_MS 100
#define NEVER INT64_MIN

typedef struct {
    size_t id;
    int64_t before_ms;
} change;

static store *file;
static dedup *ids;
static fault failure;
static int64_t window_ms, now_ms = 1700000000000;
static int64_t *seen_ms;
static size_t next_id;
static ARRAY(change) uncommitted;

static size_t below(size_t bound) {
    return (size_t)random() % bound;
}

static void require(bool ok) {
    if (ok)
        return;
    fprintf(stderr, "%s\n", failure.text);
    abort();
}

// Neighbouring ids differ only in their scope.
static void look_up(size_t id, bool remember) {
    size_t pair = id / 2;
    bool expected = seen_ms[id] != NEVER && now_ms - seen_ms[id] < window_ms;
    dedup_key entry = dedup_prepare(ids, id % 2 ? BYTES("a") : BYTES("b"),
                                    (bytes){(const char *)&pair, sizeof pair});
    while (dedup_needs_read(ids, &entry))
        require(dedup_read(ids, &entry, &failure));
    bool seen = dedup_seen(ids, &entry, now_ms);
    require(seen == expected ||
            fault_set(&failure, FAULT_SYSTEM, "id %zu of %zu: seen is %d", id, next_id, seen));
    if (seen || !remember)
        return;
    dedup_remember(ids, &entry, now_ms);
    ARRAY_PUSH(uncommitted, (change){id, seen_ms[id]});
    seen_ms[id] = now_ms;
}

static void receive(size_t count, size_t last_id) {
    for (; count && next_id < last_id; count--) {
        look_up(next_id++, true);
        now_ms += next_id % IDS_PER_MS == 0;
        if (below(16) == 0)
            look_up(below(next_id), below(8) == 0);
        if (below(16) == 0)
            look_up(next_id - 1 - below(next_id < 2000 ? next_id : 2000), true);
    }
}

static void forget_uncommitted(void) {
    while (uncommitted.count--)
        seen_ms[uncommitted.items[uncommitted.count].id] =
            uncommitted.items[uncommitted.count].before_ms;
    uncommitted.count = 0;
}

static void commit(size_t last_id, bool succeed) {
    assert(dedup_dirty(ids, now_ms) || !uncommitted.count);
    size_t written = uncommitted.count;
    dedup_plan(ids, now_ms);
    receive(below(20), last_id);
    require(store_begin(file, &failure) && dedup_write(ids, &failure));
    if (!succeed) {
        store_rollback(file);
        dedup_abandon(ids);
        forget_uncommitted();
        return;
    }
    require(store_commit(file, &failure));
    dedup_committed(ids);
    uncommitted.count -= written;
    if (written)
        memmove(uncommitted.items, uncommitted.items + written, uncommitted.count * sizeof(change));
}

static void restart(void) {
    dedup_close(ids);
    forget_uncommitted();
    ids = dedup_open(file, window_ms, &failure);
    require(ids);
}

static void run_until(size_t last_id, size_t rarity) {
    while (next_id < last_id) {
        receive(1 + below(2000), last_id);
        commit(last_id, below(rarity) != 0);
        if (below(rarity) == 0)
            restart();
    }
    store_status status;
    store_read_status(file, &status);
    printf("%" PRIu64 "\n", status.file_bytes);
}

int main(int count, char **arguments) {
    assert(count == 5);
    srandom((unsigned)strtoul(arguments[2], NULL, 10));
    size_t total = strtoul(arguments[3], NULL, 10);
    window_ms = strtol(arguments[4], NULL, 10) / IDS_PER_MS;
    seen_ms = memory_alloc(total * sizeof *seen_ms);
    for (size_t id = 0; id < total; id++)
        seen_ms[id] = NEVER;
    file = store_open(arguments[1], &failure);
    require(file);
    restart();
    run_until(total / 2, total / 20000 + 10);
    run_until(total, total / 20000 + 10);
    // Left alone for a window, it forgets everything and comes to rest.
    now_ms += window_ms;
    while (dedup_dirty(ids, now_ms))
        commit(total, true);
    dedup_close(ids);
    store_close(file);
    return 0;
}
