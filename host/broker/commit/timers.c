#include "broker/commit/timers.h"

#include "broker/agenda.h"
#include "broker/delivery/cursor.h"
#include "broker/delivery/flight.h"
#include "broker/delivery/keyed_timers.h"
#include "broker/health.h"
#include "broker/queues/catalog.h"
#include "broker/queues/loader.h"

#define RETRIES_PER_STEP 1024
#define CLAIMS_PER_STEP 1024
#define EXPIRIES_PER_STEP 2048
// Consumers never get an expired message, so sweeping them out need not be punctual.
#define EXPIRY_SWEEP_MS 50

static bool hold(const retry_row *row, void *user) {
    queue *q = catalog_find_id(user, row->queue);
    if (q)
        cursor_hold(q, row->group, row->holder, row->place);
    return true;
}

bool timers_load(broker *b, fault *f) {
    int64_t now_ms = clock_steady_ms(), due_ms;
    agenda_set_horizon(b, now_ms);
    for (timer_kind timer = 0; timer < TIMER_COUNT; timer++) {
        if (!queue_tables_next_due(b->tables, timer, timer == TIMER_RETRY ? now_ms : 0, &due_ms, f))
            return false;
        agenda_set_due(b, timer, due_ms);
    }
    return queue_tables_each_holding_retry(b->tables, now_ms, hold, b, f);
}

typedef struct {
    int64_t now_ms, last_due_ms, next_due_ms;
    ARRAY(retry_row) rows; // without their errors' text, which goes with the query
} due_retries;

static bool collect_retry(const retry_row *row, void *user) {
    due_retries *due = user;
    // The horizon is a time, so a step cannot end among retries with the same one.
    if (row->due_ms > due->now_ms ||
        (due->rows.count >= RETRIES_PER_STEP && row->due_ms > due->last_due_ms)) {
        due->next_due_ms = row->due_ms;
        return false;
    }
    due->last_due_ms = row->due_ms;
    ARRAY_PUSH(due->rows, *row);
    return true;
}

static void release(broker *b, const retry_row *row) {
    queue *q = catalog_find_id(b, row->queue);
    if (!q)
        return;
    int64_t key = KEY_OF(row->place);
    claim *c = claim_resident(q, key, key + 1);
    if (c)
        claim_move(c, c->slots[STATE_RETRYING] & BIT(SLOT_OF(row->place)), STATE_RETRYING,
                   STATE_WAITING);
    cursor_offer(q, key, BIT(SLOT_OF(row->place)));
    cursor_release(q, row->group, row->holder, row->place);
}

// None is released unless the horizon moves past it, or its claim would be read back as retrying.
static bool release_retries(broker *b, int64_t now_ms, fault *f) {
    due_retries due = {now_ms, .next_due_ms = INT64_MAX};
    bool read =
        queue_tables_each_due_retry(b->tables, agenda_horizon_ms(b), collect_retry, &due, f);
    if (read) {
        broker_lock(b);
        for (size_t i = 0; i < due.rows.count; i++)
            release(b, &due.rows.items[i]);
        agenda_set_horizon(b, due.next_due_ms <= now_ms ? due.last_due_ms : now_ms);
        agenda_set_due(b, TIMER_RETRY, due.next_due_ms);
        broker_unlock(b);
    }
    free(due.rows.items);
    return read;
}

static bool collect_claim(const claim_row *row, void *user) {
    claim_rows *rows = user;
    ARRAY_PUSH(*rows, *row);
    return rows->count < CLAIMS_PER_STEP;
}

// Returns how much of a step that was. It lets go of the lock.
static size_t expire_in(broker *b, const claim_row *row, int64_t now_ms) {
    queue *q = catalog_find_id(b, row->queue);
    claim *c;
    if (!q || q->dropped || !loader_find(q, row->key, row->key + 1, LOAD_ON_READER, &c) || !c)
        return 0;
    flight_set_aside_damaged(c);
    size_t expired = 0;
    for (uint64_t slots = claim_untaken(c); slots; slots &= slots - 1) {
        int64_t expires_ms = message_expiry_ms(c->segment->messages[FIRST_SLOT(slots)]);
        if (expires_ms && expires_ms <= now_ms) {
            flight_expire(flight_begin(c, FIRST_SLOT(slots), NULL));
            expired++;
        }
    }
    // The claim stays in memory until the commit, so its size counts against the step too.
    size_t cost = expired ? expired + (c->segment->size >> 13) : 0;
    claim_unpin(c);
    return cost;
}

typedef struct {
    broker *broker;
    int64_t now_ms;
    size_t cost;
} expiry_sweep;

static bool expire(const claim_row *row, void *user) {
    expiry_sweep *sweep = user;
    broker_lock(sweep->broker);
    sweep->cost += expire_in(sweep->broker, row, sweep->now_ms);
    bool stalled = health_stalled_until_ns(sweep->broker);
    broker_unlock(sweep->broker);
    return sweep->cost < EXPIRIES_PER_STEP && !stalled;
}

// A claim whose expired messages are all in flight stays due, and is looked at again after a pause.
static bool expire_messages(broker *b, int64_t now_ms, fault *f) {
    expiry_sweep sweep = {b, now_ms, 0};
    int64_t next_ms;
    if (!queue_tables_each_due_claim(b->tables, TIMER_EXPIRY, now_ms, expire, &sweep, f) ||
        !queue_tables_next_due(b->tables, TIMER_EXPIRY, 0, &next_ms, f))
        return false;
    if (sweep.cost < EXPIRIES_PER_STEP && next_ms < now_ms + EXPIRY_SWEEP_MS)
        next_ms = now_ms + EXPIRY_SWEEP_MS;
    broker_lock(b);
    agenda_set_due(b, TIMER_EXPIRY, next_ms);
    broker_unlock(b);
    return true;
}

// If the commit leaves any of them, it makes the timer due again.
static bool end_delays(broker *b, int64_t now_ms, claim_rows *ended, fault *f) {
    int64_t next_ms = now_ms;
    if (!queue_tables_each_due_claim(b->tables, TIMER_DELAY, now_ms, collect_claim, ended, f) ||
        (ended->count < CLAIMS_PER_STEP &&
         !queue_tables_next_due(b->tables, TIMER_DELAY, now_ms, &next_ms, f)))
        return false;
    broker_lock(b);
    agenda_set_due(b, TIMER_DELAY, next_ms);
    broker_unlock(b);
    return true;
}

void timers_fire(broker *b, int64_t now_ms, claim_rows *ended) {
    fault f;
    if ((agenda_due_ms(b, TIMER_RETRY) > now_ms || release_retries(b, now_ms, &f)) &&
        (agenda_due_ms(b, TIMER_EXPIRY) > now_ms || expire_messages(b, now_ms, &f)) &&
        (agenda_due_ms(b, TIMER_DELAY) > now_ms || end_delays(b, now_ms, ended, &f)) &&
        (agenda_due_ms(b, TIMER_KEYED) > now_ms || keyed_timers_read_due(b, now_ms, &f)))
        return;
    broker_lock(b);
    health_stall(b, &f);
    broker_unlock(b);
}
