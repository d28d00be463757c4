#include "broker/status.h"

#include "base/clock.h"
#include "broker/commit/housekeeper.h"
#include "broker/delivery/flight.h"
#include "broker/delivery/gates.h"
#include "broker/delivery/route.h"
#include "broker/delivery/unmatched.h"
#include "broker/health.h"
#include "broker/queues/catalog.h"
#include "store/reader.h"

#define QUEUES_PER_TURN 64
// How many snoozed messages a search for an error passes over.
#define MOST_SNOOZES 1024
// A longer count of unmatched messages goes on in the background.
#define COUNTING_NS (20 * NS_PER_MS)

static bool first_claim(const claim_row *row, void *user) {
    *(claim_row *)user = *row;
    return false;
}

// This one is called without the lock.
static void read_oldest(broker *b, queue_status *s) {
    if (!s->has_stored)
        return;
    queue_tables *tables = reader_take(b->reader);
    for (int lane = 0; lane < LANE_COUNT; lane++) {
        claim_row row = {.key = -1};
        queue_tables_each_claim(tables, s->id, LANE_START(lane), LANE_START(LANE_COUNT),
                                first_claim, &row, &(fault){0});
        if (row.key < 0)
            break;
        lane = LANE_OF(row.key);
        if (!s->oldest_ms || row.oldest_ms < s->oldest_ms)
            s->oldest_ms = row.oldest_ms;
    }
    reader_give_back(b->reader);
}

typedef struct {
    char **error;
    bool failure; // it is one, and not a snooze
    int rows_left;
} error_search;

static bool consider_error(const retry_row *row, void *user) {
    error_search *search = user;
    search->failure = row->attempts && row->error.len && !flight_is_snooze(row->error);
    if (search->failure || (!*search->error && row->error.len)) {
        free(*search->error);
        *search->error = memory_text(row->error);
    }
    return !search->failure && --search->rows_left > 0;
}

// So is this one.
static void read_error(broker *b, queue_status *s) {
    if (!s->counts.retrying)
        return;
    queue_tables *tables = reader_take(b->reader);
    error_search search = {.error = &s->last_error, .rows_left = MOST_SNOOZES};
    queue_tables_each_retry(tables, s->id, s->last_failed, s->last_failed + 1, consider_error,
                            &search, &(fault){0});
    if (!search.failure)
        queue_tables_each_retry(tables, s->id, 0, INT64_MAX, consider_error, &search, &(fault){0});
    reader_give_back(b->reader);
}

static char *copy(const char *text) {
    return memory_text(bytes_of(text));
}

static void describe_consumers(const queue *q, queue_status *s) {
    for (const cursor *k = outlet_cursors(q); k; k = k->sibling) {
        for (consumer *c = k->consumers; c; c = c->next) {
            const queue *full = s->awaited_room ? NULL : route_awaited_room(c);
            s->awaited_room = full ? copy(full->name) : s->awaited_room;
            ARRAY_PUSH(s->consumers, copy(c->name));
        }
    }
}

static void describe_holds(consumer *c, hold_list *holds) {
    size_t first = holds->count;
    const queue *full = route_awaited_room(c);
    fault stall;
    if (!health_works(c->broker, &stall))
        ARRAY_PUSH(*holds, (hold_status){HOLD_STALL, .cause = copy(stall.text)});
    if (full)
        ARRAY_PUSH(*holds, (hold_status){HOLD_FULL_DESTINATION, .cause = copy(full->name)});
    gates_list_holds(c, holds);
    for (size_t i = first; i < holds->count; i++)
        holds->items[i].consumer = copy(c->name);
}

static void describe_listeners(const queue *q, hold_list *holds) {
    for (const cursor *k = outlet_cursors(q); k; k = k->sibling)
        for (consumer *c = k->consumers; c && !k->remote; c = c->next)
            describe_holds(c, holds);
}

static queue_status describe(const queue *q) {
    const queue *policy = q->topic ? catalog_find(q->broker, bytes_of(q->topic)) : q;
    queue_status s = {
        .id = q->id,
        .has_stored = q->saved.depth > q->saved.delayed,
        .name = copy(q->name),
        .topic = copy(q->topic),
        .selector = copy(q->selector_text),
        .last_failed = q->last_failed,
        .kind = q->kind,
        .durable = !q->ephemeral,
        .counts = q->saved,
        .in_flight = q->outlet ? q->outlet->in_flight : 0,
        .unmatched = q->outlet ? q->outlet->unmatched.count : 0,
        .max_depth = policy ? policy->max_depth : 0,
        .enqueued = q->tally.enqueued,
        .acknowledged = q->tally.acknowledged,
        .failed = q->tally.failed,
        .dead_lettered = q->tally.dead_lettered,
        .duplicates = q->tally.duplicates,
    };
    s.counts.depth = queue_depth(q);
    describe_consumers(q, &s);
    return s;
}

// It lets go of the lock.
static void count_unmatched(queue *q, int64_t deadline_ns) {
    bool more = q->saved.depth && unmatched_ask(q);
    while (more && clock_monotonic_ns() < deadline_ns)
        more = unmatched_step(q);
    if (more)
        housekeeper_count_unmatched(q);
}

// Returns the id of the last queue that it looked at, or 0 if there are no more.
static int64_t read_some(broker *b, int64_t after, size_t most, int64_t deadline_ns,
                         broker_status *out) {
    size_t first = out->queues.count;
    broker_lock(b);
    queue *q = catalog_after(b, after);
    for (int turn = 0; q && turn < QUEUES_PER_TURN && out->queues.count < most; turn++) {
        count_unmatched(q, deadline_ns);
        if (!q->dropped)
            ARRAY_PUSH(out->queues, describe(q));
        describe_listeners(q, &out->holds);
        after = q->id;
        q = catalog_next(q);
    }
    broker_unlock(b);
    for (size_t i = first; i < out->queues.count; i++) {
        read_oldest(b, &out->queues.items[i]);
        read_error(b, &out->queues.items[i]);
    }
    return q ? after : 0;
}

void status_read_refusal(broker *b, fault *refusal) {
    // The housekeeper may be waiting for the writer, and not have seen this yet.
    if (!store_check_files(b->store, refusal) || !health_has_room(b, refusal))
        return;
    broker_lock(b);
    health_works(b, refusal);
    broker_unlock(b);
}

void status_read(broker *b, int64_t after, size_t most_queues, broker_status *out) {
    store_read_status(b->store, &out->store);
    int64_t deadline_ns = clock_monotonic_ns() + COUNTING_NS;
    do
        after = read_some(b, after, most_queues, deadline_ns, out);
    while (after && out->queues.count < most_queues);
    out->next_page = after;
    status_read_refusal(b, &out->refusal);
}

void status_free(broker_status *s) {
    for (size_t i = 0; i < s->queues.count; i++) {
        queue_status *q = &s->queues.items[i];
        for (size_t c = 0; c < q->consumers.count; c++)
            free(q->consumers.items[c]);
        void *blocks[] = {q->name,       q->topic,        q->selector,
                          q->last_error, q->awaited_room, q->consumers.items};
        for (size_t block = 0; block < COUNT_OF(blocks); block++)
            free(blocks[block]);
    }
    for (size_t i = 0; i < s->holds.count; i++) {
        free(s->holds.items[i].consumer);
        free(s->holds.items[i].cause);
    }
    free(s->holds.items);
    free(s->queues.items);
    *s = (broker_status){0};
}
