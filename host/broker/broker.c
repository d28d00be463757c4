#include "broker/broker.h"

#include "broker/commit/commit.h"
#include "broker/commit/housekeeper.h"
#include "broker/commit/write_set.h"
#include "broker/delivery/cursor.h"
#include "broker/delivery/gates.h"
#include "broker/delivery/hold_log.h"
#include "broker/delivery/keyed_timers.h"
#include "broker/delivery/route.h"
#include "broker/delivery/steps.h"
#include "broker/health.h"
#include "broker/queues/catalog.h"
#include "broker/queues/quota.h"
#include "broker/queues/read_ahead.h"
#include "store/reader.h"
#include "store/repair.h"
#include "store/scratch.h"
#include "store/spill_vfs.h"

#include <sys/param.h>

static broker *broker_new(const broker_options *options) {
    broker *b = NEW(broker);
    // The lock is held for well under a microsecond at a time.
    *b = (broker){.lock = SPINNING_LOCK(LOCK_BROKER),
                  .prepare = options->prepare,
                  .agenda = agenda_open(),
                  .catalog = catalog_open(),
                  .flights = flights_open(),
                  .router = router_open(),
                  .gates = gates_open(),
                  .write_set = NEW(write_set)};
    return b;
}

static bool load(broker *b, const broker_options *options, fault *f) {
    bool beyond_repair;
    int64_t last_segment_id;
    if (!repair_prepare(b->store, &beyond_repair, f))
        return false;
    spill_vfs_set_reserve(options->disk_reserve_bytes);
    b->dedup_window_ms = options->dedup_window_ms;
    b->health = health_open(options->disk_reserve_bytes, beyond_repair);
    b->tables = queue_tables_open(store_db(b->store));
    b->hold_log = hold_log_open(b->store);
    b->scratch = scratch_open(store_path(b->store));
    b->read_ahead = read_ahead_open(b->store, b->prepare);
    // The housekeeper's comes first, since it sets the clock.
    if (!(b->housekeeper = housekeeper_open(b, f)) || !(b->reader = reader_open(b->store, f)) ||
        !(b->dedup = dedup_open(b->store, options->dedup_window_ms, f)) ||
        !(b->quotas = quota_open(b->tables, f)) || !catalog_load(b, f) || !timers_load(b, f) ||
        !gates_load(b, f) || !(b->keyed_timers = keyed_timers_open(b, f)) ||
        !(b->steps = steps_open(b, f)) ||
        !queue_tables_last_segment(b->tables, &last_segment_id, f))
        return false;
    b->packer = packer_open(last_segment_id);
    return housekeeper_start(b, f);
}

broker *broker_open(const broker_options *options, fault *f) {
    for (bool first = true, again = true; again; first = false) {
        broker *b = broker_new(options);
        b->store = store_open(options->path, f);
        if (b->store && load(b, options, f))
            return b;
        again = first && b->store && f->code == FAULT_DAMAGED && repair_request(b->store);
        broker_close(b);
    }
    return NULL;
}

// Lent messages that no commit has stored are still their lenders'.
static void forget_postponed(broker *b) {
    if (!b->packer)
        return;
    packer_take(b, &b->write_set->arrivals, false);
    packer_release(b, &b->write_set->arrivals);
}

void broker_close(broker *b) {
    if (b->store)
        store_stop_waiting(b->store);
    housekeeper_close(b);
    commit_pending(b);
    forget_postponed(b);
    for (queue *q; (q = catalog_after(b, 0));) {
        cursor_forget_queue(q);
        catalog_free(q);
    }
    write_set_free(b->write_set);
    steps_close(b->steps);
    keyed_timers_close(b->keyed_timers);
    router_close(b->router);
    gates_close(b->gates);
    hold_log_close(b->hold_log);
    flights_close(b->flights);
    packer_close(b->packer);
    quota_close(b->quotas);
    read_ahead_close(b->read_ahead);
    catalog_close(b->catalog);
    free(b->health);
    agenda_close(b->agenda);
    scratch_close(b->scratch);
    dedup_close(b->dedup);
    reader_close(b->reader);
    queue_tables_close(b->tables);
    store_close(b->store);
    free(b);
}

store *broker_store(broker *b) {
    return b->store;
}

void broker_declare(broker *b, const destination_policy *policies, size_t count) {
    broker_lock(b);
    catalog_declare(b, policies, count);
    route_review_room(b);
    broker_unlock(b);
}

static bool may_delete(const queue *q, bytes name, fault *f) {
    bool subscription = destination_kind_of(name) == DESTINATION_SUBSCRIPTION;
    bytes shown = subscription ? bytes_after(name, strlen(SUBSCRIPTION_PREFIX)) : name;
    const char *kind = subscription ? "subscription" : "destination";
    if (!q)
        return fault_set(f, FAULT_NOT_FOUND, "there is no %s '%.*s'", kind, BYTES_QUOTE(shown));
    if (outlet_cursors(q) || (q->outlet && q->outlet->lenders))
        return fault_set(f, FAULT_CONFLICT, "the %s '%.*s' is in use by %s", kind,
                         BYTES_QUOTE(shown),
                         outlet_cursors(q) ? outlet_cursors(q)->consumers->name : "a connection");
    return true;
}

bool broker_delete(broker *b, bytes name, int64_t *discarded, fault *f) {
    broker_lock(b);
    queue *q = catalog_find(b, name);
    bool deleted = may_delete(q, name, f);
    if (deleted && discarded)
        *discarded = queue_depth(q);
    else if (deleted && queue_depth(q))
        deleted = fault_set(f, FAULT_CONFLICT, "%s holds messages", q->name);
    if (deleted)
        catalog_drop(q);
    broker_unlock(b);
    return deleted;
}

bool broker_retry_now(broker *b, bytes name, size_t *count, fault *f) {
    broker_lock(b);
    queue *q = catalog_find(b, name);
    haste h = {q ? q->id : 0, .snoozes = true};
    broker_unlock(b);
    bool done = q || fault_set(f, FAULT_NOT_FOUND, "there is no %.*s", BYTES_QUOTE(name));
    while (done && !h.finished) {
        store_acquire(b->store);
        done = haste_step(b, &h, f) && commit_now(b, f);
        store_release(b->store);
    }
    *count = h.count;
    if (!done)
        return false;
    broker_lock(b);
    gates_lift(b, h.queue);
    broker_unlock(b);
    return broker_submit_and_wait(b, &(submission){0}, f);
}

bool broker_read_value(broker *b, bytes key, char **value, size_t *size, fault *f) {
    bool read = queue_tables_read_value(reader_take(b->reader), key, value, size, f);
    reader_give_back(b->reader);
    if (!read)
        broker_stall(b, f);
    return read;
}

void broker_stall(broker *b, const fault *f) {
    broker_lock(b);
    health_stall(b, f);
    broker_unlock(b);
}

void broker_commit(broker *b) {
    commit_pending(b);
}

void broker_write_alone(broker *b) {
    commit_and_keep_writer(b);
}

void broker_promise(broker *b, bool promised) {
    agenda_promise(b, promised);
}

bool broker_overdue(broker *b, int64_t now_ns) {
    return agenda_overdue(b, now_ns);
}

void broker_store_first(broker *b, int64_t duration_ms) {
    broker_lock(b);
    agenda_store_first(b, clock_monotonic_ns() + duration_ms * NS_PER_MS);
    broker_unlock(b);
}

void broker_simulate(broker *b) {
    broker_lock(b);
    gates_simulate(b);
    broker_unlock(b);
}

int64_t broker_next_due_ms(broker *b) {
    broker_lock(b);
    int64_t alarm_ns = gates_alarm_ns(b);
    int64_t due_ms = MIN(agenda_due_ms(b, TIMER_RETRY), agenda_due_ms(b, TIMER_DELAY));
    broker_unlock(b);
    return alarm_ns == INT64_MAX ? due_ms : MIN(due_ms, (alarm_ns + NS_PER_MS - 1) / NS_PER_MS);
}

void broker_advance(broker *b, int64_t by_ms) {
    clock_advance(by_ms);
    // Sweeps for expired messages are spaced out, and this one must not wait its turn.
    store_acquire(b->store);
    broker_lock(b);
    agenda_set_due(b, TIMER_EXPIRY, 0);
    broker_unlock(b);
    store_release(b->store);
    for (bool due = true; due;) {
        commit_upkeep(b);
        broker_lock(b);
        gates_ring(b);
        due = !health_stalled_until_ns(b) && agenda_next_due_ms(b) <= clock_steady_ms();
        broker_unlock(b);
    }
}
