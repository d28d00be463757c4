#include "broker/broker.h"

#include "base/clock.h"
#include "broker/commit.h"
#include "broker/flight.h"
#include "broker/keeper.h"
#include "broker/pending.h"
#include "broker/plan.h"
#include "broker/queue.h"
#include "broker/quota.h"
#include "broker/route.h"
#include "broker/timer.h"
#include "broker/unit.h"
#include "store/repair.h"

#include <inttypes.h>
#include <semaphore.h>

// A smaller submission is not worth a block of scans.
#define FEWEST_SCANNED 16

static bool load(broker *b, const broker_options *options, fault *f) {
    if (!repair_prepare(b->store, &b->beyond_repair, f))
        return false;
    b->scratch = scratch_open(store_path(b->store));
    b->ledger = ledger_open(b->store, f);
    b->scout = scout_open(b->store);
    if (b->ledger && keeper_restore_clock(b, f))
        b->dedup = dedup_open(b->store, options->dedup_window_ms, f);
    return b->dedup && queue_load_all(b, f) && quota_load(b, f) && timer_load(b, f) &&
           ledger_last_segment(b->ledger, &b->last_segment_id, f) && keeper_start(b, f);
}

static broker *broker_new(const broker_options *options) {
    broker *b = NEW(broker);
    // The lock is held for well under a microsecond at a time, so spinning beats sleeping.
    pthread_mutexattr_t adaptive;
    pthread_mutexattr_init(&adaptive);
    pthread_mutexattr_settype(&adaptive, PTHREAD_MUTEX_ADAPTIVE_NP);
    pthread_mutex_init(&b->lock, &adaptive);
    pthread_cond_init(&b->keeper_wake, NULL);
    b->disk_reserve_bytes = options->disk_reserve_bytes;
    b->random = (uint64_t)clock_monotonic_ns();
    return b;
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

static void free_batch(batch *empty) {
    free(empty->outputs.items);
    free(empty->runs.items);
    free(empty->segments.items);
}

void broker_close(broker *b) {
    if (b->store)
        store_stop_waiting(b->store);
    keeper_stop(b);
    broker_commit(b);
    queue_free_all(b);
    quota_free_all(b);
    for (flight *fl = b->spare_flights, *next; fl; fl = next) {
        next = fl->next;
        free(fl);
    }
    free_batch(&b->open);
    free_batch(&b->writing);
    plan_free(&b->plan);
    draft_free(&b->draft);
    buffer_free(&b->text);
    if (b->dedup)
        dedup_close(b->dedup);
    scratch_close(b->scratch);
    scout_close(b->scout);
    ledger_close(b->ledger);
    store_close(b->store);
    pthread_cond_destroy(&b->keeper_wake);
    pthread_mutex_destroy(&b->lock);
    free(b);
}

store *broker_store(broker *b) {
    return b->store;
}

void broker_declare(broker *b, const destination_policy *policies, size_t count) {
    broker_lock(b);
    for (queue *q = b->by_name; q; q = q->by_name.next) {
        q->max_depth = 0;
        free(q->expiry_queue);
        q->expiry_queue = NULL;
    }
    b->bounded = false;
    for (size_t i = 0; i < count; i++) {
        queue *q = queue_ensure(b, bytes_of(policies[i].destination));
        q->max_depth = policies[i].max_depth;
        free(q->expiry_queue);
        q->expiry_queue = memory_text(bytes_of(policies[i].expiry_queue));
        b->bounded |= q->max_depth > 0;
    }
    broker_unlock(b);
}

bool broker_unsubscribe(broker *b, bytes name, int64_t *discarded, fault *f) {
    broker_lock(b);
    b->text.len = 0;
    buffer_append(&b->text, BYTES(SUBSCRIPTION_PREFIX));
    buffer_append(&b->text, name);
    queue *q = queue_find(b, buffer_bytes(&b->text));
    bool dropped = q && !q->views;
    if (dropped) {
        *discarded = queue_depth(q);
        queue_drop(q);
    } else if (q) {
        fault_set(f, FAULT_CONFLICT, "the subscription '%.*s' is in use by %s", BYTES_QUOTE(name),
                  q->views->consumers->name);
    } else {
        fault_set(f, FAULT_NOT_FOUND, "there is no subscription '%.*s'", BYTES_QUOTE(name));
    }
    broker_unlock(b);
    return dropped && broker_submit_and_wait(b, &(submission){0}, f);
}

static bool fits_on_disk(broker *b, const submission *s, fault *f) {
    size_t message_bytes = 0;
    for (size_t i = 0; i < s->message_count; i++)
        message_bytes += s->messages[i]->size;
    return footprint_fits(b, NULL, message_bytes, f);
}

static bool disk_accepts(const broker *b, fault *f) {
    // Just after a failure, taking more would only fail the next commit, and the handlers with it.
    if (b->stalled_until_ns) {
        *f = b->stall_cause;
        return false;
    }
    return !b->disk_low ||
           fault_set(f, FAULT_NO_SPACE,
                     "the database's disk is nearly full: less than the reserve of %" PRIu64
                     " bytes is left",
                     b->disk_reserve_bytes);
}

// Whether its producer has given up the wait for the disk.
static bool needs_no_commit(const submission *s) {
    for (size_t i = 0; i < s->message_count; i++)
        if (s->messages[i]->persistent || message_has(s->messages[i], FIELD_DEDUP_ID))
            return false;
    return s->message_count > 0 && s->settlement_count == 0;
}

static bool send_all(broker *b, const submission *s, prescan *scans, fault *f) {
    if (s->earlier_failure && s->earlier_failure->code) {
        *f = *s->earlier_failure;
        return false;
    }
    if (s->dedup_id.ptr && route_seen(b, s->messages[0], s->dedup_id, false)) {
        for (size_t i = 0; i < s->message_count; i++)
            route_drop_duplicate(b, s->messages[i]);
        if (s->repeated)
            *s->repeated = true;
        return true;
    }
    if (!disk_accepts(b, f) || !fits_on_disk(b, s, f) ||
        (s->quota_bytes && !quota_admits(b, s->messages, s->message_count, s->quota_bytes, f)) ||
        !route_admit(b, s->messages, s->message_count, NULL, false, f))
        return false;
    if (s->dedup_id.ptr)
        route_seen(b, s->messages[0], s->dedup_id, true);
    for (size_t i = 0; i < s->message_count; i++) {
        segment *home = route_message(b, s->messages[i], true);
        b->gauge.waiting += home ? b->targets.count : 0;
        if (home && scans)
            segment_add_scan(home, home->count - 1, scans, i);
    }
    return true;
}

static prescan *scan_arrivals(broker *b, const submission *s) {
    if (s->message_count < FEWEST_SCANNED)
        return NULL;
    broker_lock(b);
    bool pays = prescan_spend(&b->gauge, s->message_count);
    broker_unlock(b);
    return pays ? prescan_make(s->messages, s->message_count) : NULL;
}

bool broker_submit(broker *b, const submission *s, fault *f) {
    bool unconfirmed = needs_no_commit(s) && !b->congested;
    prescan *scans = scan_arrivals(b, s);
    broker_lock(b);
    bool accepted = s->message_count == 0 || send_all(b, s, scans, f);
    prescan_release(scans);
    if (accepted) {
        for (size_t i = 0; i < s->settlement_count; i++)
            flight_settle(FLIGHT_OF(s->settlements[i].delivery), &s->settlements[i].verdict);
        if (s->confirm && unconfirmed)
            commit_confirm(s->confirm);
        if (s->confirm && !unconfirmed)
            pending_confirm(b, s->confirm);
        else if (s->message_count)
            pending_hurry(b);
    }
    broker_unlock(b);
    return accepted;
}

typedef struct {
    confirm confirm;
    sem_t done;
    fault *fault;
    const commit_proof *proof;
} waiter;

static void wake_committed(confirm *c, const commit_proof *proof) {
    waiter *w = CONTAINER_OF(c, waiter, confirm);
    w->proof = proof;
    sem_post(&w->done);
}

static void wake_refused(confirm *c, const fault *why) {
    waiter *w = CONTAINER_OF(c, waiter, confirm);
    *w->fault = *why;
    sem_post(&w->done);
}

static void free_messages(const submission *s, size_t first) {
    for (size_t i = first; i < s->message_count; i++)
        free(s->messages[i]);
}

bool broker_submit_and_wait(broker *b, const submission *s, fault *f) {
    waiter w = {.confirm = {.committed = wake_committed, .refused = wake_refused}, .fault = f};
    submission awaited = *s;
    awaited.confirm = &w.confirm;
    sem_init(&w.done, 0, 0);
    if (broker_submit(b, &awaited, f)) {
        while (sem_wait(&w.done) != 0) {
        }
    } else {
        free_messages(s, 0);
    }
    sem_destroy(&w.done);
    return w.proof != NULL;
}

bool broker_remember(broker *b, const submission *s, const remembered *values, size_t count,
                     fault *f) {
    unit u = {.broker = b};
    bool sound = true;
    size_t sent = 0;
    while (s && sound && sent < s->message_count)
        sound = unit_send(&u, s->messages[sent++], f);
    if (s)
        free_messages(s, sent);
    sound = sound && unit_write(&u, f);
    for (size_t i = 0; sound && i < count; i++)
        sound = ledger_put_value(b->ledger, values[i].key, values[i].value, f);
    if (!sound)
        unit_assess(&u, HOSTS_STATEMENT, f);
    sound = sound && unit_commit(&u, f);
    unit_free(&u);
    return sound;
}

bool broker_recall(broker *b, bytes key, char **value, size_t *size, fault *f) {
    broker_lock(b);
    bool read = ledger_read_value(b->ledger, key, value, size, f);
    if (!read)
        pending_stall(b, f);
    broker_unlock(b);
    return read;
}

bool broker_has_room(broker *b, message *m) {
    fault f;
    broker_lock(b);
    bool fits = route_admit(b, &m, 1, NULL, false, &f) || f.code != FAULT_FULL;
    broker_unlock(b);
    return fits;
}

bool broker_congested(broker *b) {
    return b->congested;
}

void broker_promise(broker *b, bool promised) {
    b->promised = promised;
    // Without the lock this signal can be missed, and then the keeper's tick makes up for it.
    if (!promised && b->awaited)
        pthread_cond_signal(&b->keeper_wake);
}

bool broker_overdue(broker *b, int64_t now_ns) {
    int64_t since_ns = b->pending_since_ns;
    return since_ns && now_ns - since_ns >= COMMIT_WITHIN_NS && now_ns >= b->handlers_turn_ns;
}

void broker_store_first(broker *b, int64_t duration_ms) {
    broker_lock(b);
    b->store_first_until_ns = clock_monotonic_ns() + duration_ms * NS_PER_MS;
    broker_unlock(b);
}
