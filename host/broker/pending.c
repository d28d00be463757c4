#include "broker/pending.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/restart.h"
#include "store/repair.h"

#include <assert.h>

#define STALL_NS (250 * NS_PER_MS)

void pending_note(broker *b) {
    if (b->pending_since_ns)
        return;
    b->pending_since_ns = clock_monotonic_ns();
    if (!b->keeper_ticking)
        pthread_cond_signal(&b->keeper_wake);
}

void pending_hurry(broker *b) {
    pending_note(b);
    b->awaited = true;
    if (!b->promised)
        pthread_cond_signal(&b->keeper_wake);
}

void pending_confirm(broker *b, confirm *c) {
    c->next = NULL;
    *(b->open.confirms ? &b->open.last_confirm->next : &b->open.confirms) = c;
    b->open.last_confirm = c;
    pending_hurry(b);
}

void pending_queue(queue *q) {
    if (!q->dirty)
        ARRAY_PUSH(q->broker->dirty, q);
    q->dirty = true;
    pending_note(q->broker);
}

void pending_deadline(broker *b, ledger_timer timer, int64_t due_ms) {
    if (due_ms && due_ms < b->due_ms[timer])
        b->due_ms[timer] = due_ms;
}

// Whatever is not committed was not confirmed, so nothing is lost by going at once.
static void restart_to_repair(broker *b, const fault *f) {
    if (b->beyond_repair || !repair_request(b->store))
        return;
    log_error("restarting to repair the host's tables: %s", f->text);
    restart_now();
}

void broker_stall(broker *b, const fault *f) {
    broker_lock(b);
    pending_stall(b, f);
    broker_unlock(b);
}

void pending_stall(broker *b, const fault *f) {
    // A file that was truncated or replaced reads as damaged, and a restart would end its rescue.
    if (f->code == FAULT_DAMAGED && store_check_files(b->store, &(fault){0}))
        restart_to_repair(b, f);
    if (!b->failing && store_check_files(b->store, &(fault){0}))
        log_error("the database is failing, and the host will keep trying: %s", f->text);
    assert(f->code != FAULT_NONE);
    if (f->code == FAULT_NO_SPACE)
        b->found_full_ns = clock_monotonic_ns();
    b->failing = true;
    b->stall_cause = *f;
    b->stalled_until_ns = clock_monotonic_ns() + STALL_NS;
    pthread_cond_signal(&b->keeper_wake);
}
