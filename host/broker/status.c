#include "broker/status.h"

#include "base/clock.h"
#include "broker/census.h"
#include "broker/queue.h"

// A longer count of unmatched messages goes on in the background.
#define CENSUS_WAIT_NS (20 * NS_PER_MS)

static bool first_run(const ledger_run *row, void *user) {
    *(ledger_run *)user = *row;
    return false;
}

static int64_t oldest_ms(const queue *q) {
    int64_t oldest = 0;
    for (int lane = 0; lane < LANE_COUNT && q->saved.depth > q->saved.delayed; lane++) {
        ledger_run row = {.key = -1};
        fault ignored;
        ledger_each_run(q->broker->ledger, q->id, LANE_START(lane), LANE_START(LANE_COUNT),
                        first_run, &row, &ignored);
        if (row.key < 0)
            break;
        lane = LANE_OF(row.key);
        if (!oldest || row.oldest_ms < oldest)
            oldest = row.oldest_ms;
    }
    return oldest;
}

static char *copy(const char *text) {
    return memory_text(bytes_of(text));
}

static queue_status describe(const queue *q) {
    const queue *policy = q->topic ? queue_find(q->broker, bytes_of(q->topic)) : q;
    queue_status s = {
        .name = copy(q->name),
        .topic = copy(q->topic),
        .selector = copy(q->selector_text),
        .last_error = q->saved.retrying ? copy(q->last_error) : NULL,
        .kind = q->kind,
        .durable = !q->ephemeral,
        .counts = q->saved,
        .in_flight = q->in_flight,
        .unmatched = q->census.unmatched,
        .oldest_ms = oldest_ms(q),
        .max_depth = policy ? policy->max_depth : 0,
        .enqueued = q->enqueued,
        .acknowledged = q->acknowledged,
        .failed = q->failed,
        .dead_lettered = q->dead_lettered,
        .duplicates = q->duplicates,
    };
    s.counts.depth = queue_depth(q);
    for (const view *v = q->views; v; v = v->sibling)
        for (const consumer *c = v->consumers; c; c = c->next)
            ARRAY_PUSH(s.consumers, copy(c->name));
    return s;
}

void status_read_refusal(broker *b, fault *refusal) {
    // The keeper may be waiting for the writer, and not have seen this yet.
    if (!store_check_files(b->store, refusal))
        return;
    broker_lock(b);
    if (b->disk_low)
        fault_set(refusal, FAULT_NO_SPACE, "the database's disk is nearly full");
    else if (b->stalled_until_ns)
        *refusal = b->stall_cause;
    broker_unlock(b);
}

void status_read(broker *b, broker_status *out) {
    store_read_status(b->store, &out->store);
    int64_t deadline_ns = clock_monotonic_ns() + CENSUS_WAIT_NS;
    broker_lock(b);
    for (queue *q = b->by_name; q; q = q->by_name.next)
        if (q->saved.depth)
            census_ask(q);
    while (census_step(b) && clock_monotonic_ns() < deadline_ns) {
        broker_unlock(b);
        clock_sleep_ns(1); // lets a waiting thread have the lock
        broker_lock(b);
    }
    if (b->counting.count)
        pthread_cond_signal(&b->keeper_wake);
    for (const queue *q = b->by_name; q; q = q->by_name.next)
        ARRAY_PUSH(out->queues, describe(q));
    broker_unlock(b);
    status_read_refusal(b, &out->refusal);
}

void status_free(broker_status *s) {
    for (size_t i = 0; i < s->queues.count; i++) {
        queue_status *q = &s->queues.items[i];
        for (size_t c = 0; c < q->consumers.count; c++)
            free(q->consumers.items[c]);
        void *blocks[] = {q->name, q->topic, q->selector, q->last_error, q->consumers.items};
        for (size_t block = 0; block < COUNT_OF(blocks); block++)
            free(blocks[block]);
    }
    free(s->queues.items);
    *s = (broker_status){0};
}
