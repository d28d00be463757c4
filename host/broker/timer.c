#include "broker/timer.h"

#include "base/clock.h"
#include "broker/flight.h"
#include "broker/pending.h"
#include "broker/queue.h"
#include "broker/run.h"
#include "broker/view.h"

#define RETRIES_PER_STEP 1024
#define EXPIRIES_PER_STEP 2048
// Consumers never get an expired message, so sweeping them out need not be punctual.
#define EXPIRY_SWEEP_MS 50

typedef struct {
    broker *broker;
    int64_t now_ms;
    int64_t last_due_ms, next_due_ms;
    int done;
    ARRAY(ledger_retry) due; // without their errors' text, which goes with the query
} sweep;

static bool hold(const ledger_retry *row, void *user) {
    queue *q = queue_find_id(user, row->queue);
    if (q)
        view_hold(q, row->group, row->holder, row->place);
    return true;
}

bool timer_load(broker *b, fault *f) {
    b->horizon_ms = clock_steady_ms();
    for (ledger_timer timer = 0; timer < TIMER_COUNT; timer++)
        if (!ledger_next_due(b->ledger, timer, timer == TIMER_RETRY ? b->horizon_ms : 0,
                             &b->due_ms[timer], f))
            return false;
    return ledger_each_holding_retry(b->ledger, b->horizon_ms, hold, b, f);
}

static bool collect_due(const ledger_retry *row, void *user) {
    sweep *s = user;
    // The horizon is a time, so a step cannot end among retries with the same one.
    if (row->due_ms > s->now_ms ||
        (s->due.count >= RETRIES_PER_STEP && row->due_ms > s->last_due_ms)) {
        s->next_due_ms = row->due_ms;
        return false;
    }
    s->last_due_ms = row->due_ms;
    ARRAY_PUSH(s->due, *row);
    return true;
}

static void release(broker *b, const ledger_retry *row) {
    queue *q = queue_find_id(b, row->queue);
    if (!q)
        return;
    run *r = run_resident(q, KEY_OF(row->place));
    uint64_t bit = BIT(SLOT_OF(row->place));
    // The row can be read before its commit is applied, while the message cannot yet be taken. That
    // commit finds it behind the horizon, and releases it.
    if (r && (r->taken & ~r->waiting & bit))
        return;
    if (r)
        r->waiting &= ~bit;
    view_offer(q, KEY_OF(row->place), bit);
    view_release(q, row->group, row->holder, row->place);
}

// None is released unless the horizon moves past it, or its run would be read back as waiting.
static void release_retries(broker *b, int64_t now_ms) {
    sweep s = {b, now_ms, .next_due_ms = INT64_MAX};
    fault f;
    if (ledger_each_due_retry(b->ledger, b->horizon_ms, collect_due, &s, &f)) {
        for (size_t i = 0; i < s.due.count; i++)
            release(b, &s.due.items[i]);
        b->horizon_ms = s.next_due_ms <= now_ms ? s.last_due_ms : now_ms;
        b->due_ms[TIMER_RETRY] = s.next_due_ms;
    } else {
        pending_stall(b, &f);
    }
    free(s.due.items);
}

static bool expire(const ledger_run *row, void *user) {
    sweep *s = user;
    queue *q = queue_find_id(s->broker, row->queue);
    run *r;
    if (!q || q->dropped)
        return true;
    if (!run_find(q, row->key, row->key + 1, &r))
        return false;
    if (!r)
        return true;
    int done_before = s->done;
    flight_set_aside_damaged(r);
    for (uint64_t slots = r->present & ~r->taken; slots; slots &= slots - 1) {
        int64_t expires_ms = expiry_ms(r->segment->messages[FIRST_SLOT(slots)]);
        if (expires_ms && expires_ms <= s->now_ms) {
            flight_expire(flight_begin(r, FIRST_SLOT(slots), NULL));
            s->done++;
        }
    }
    // The run stays in memory until the commit, so its size counts against the step too.
    if (s->done > done_before)
        s->done += (int)(r->segment->size >> 13);
    run_unpin(r);
    return s->done < EXPIRIES_PER_STEP;
}

static bool expire_messages(broker *b, int64_t now_ms) {
    sweep s = {b, .now_ms = now_ms};
    const flight *last = b->open.settled ? b->open.last_settled : NULL;
    int64_t *due_ms = &b->due_ms[TIMER_EXPIRY];
    fault f;
    if (!ledger_each_due_run(b->ledger, TIMER_EXPIRY, now_ms, expire, &s, &f) ||
        !ledger_next_due(b->ledger, TIMER_EXPIRY, 0, due_ms, &f)) {
        *due_ms = now_ms;
        pending_stall(b, &f);
    }
    bool expired_some = b->open.settled && b->open.last_settled != last;
    if (!expired_some || s.done < EXPIRIES_PER_STEP)
        b->next_sweep_ms = now_ms + EXPIRY_SWEEP_MS;
    return expired_some;
}

static int64_t next_expiry_ms(const broker *b) {
    return b->due_ms[TIMER_EXPIRY] > b->next_sweep_ms ? b->due_ms[TIMER_EXPIRY] : b->next_sweep_ms;
}

bool timer_step(broker *b, int64_t now_ms) {
    if (b->due_ms[TIMER_RETRY] <= now_ms)
        release_retries(b, now_ms);
    bool expired_some = next_expiry_ms(b) <= now_ms && expire_messages(b, now_ms);
    return expired_some || b->due_ms[TIMER_DELAY] <= now_ms;
}

int64_t timer_next_ms(const broker *b) {
    int64_t next_ms = next_expiry_ms(b);
    next_ms = b->due_ms[TIMER_RETRY] < next_ms ? b->due_ms[TIMER_RETRY] : next_ms;
    return b->due_ms[TIMER_DELAY] < next_ms ? b->due_ms[TIMER_DELAY] : next_ms;
}
