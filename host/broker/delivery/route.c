#include "broker/delivery/route.h"

#include "broker/delivery/cursor.h"
#include "broker/queues/catalog.h"
#include "broker/queues/packer.h"
#include "broker/queues/repeats.h"
#include "broker/queues/topic.h"

#include <inttypes.h>

typedef struct router {
    queue_list targets;          // of the message last resolved
    ARRAY(consumer *) overflown; // those that have overflows
    uint64_t searches;           // for a cycle, so far
} router;

router *router_open(void) {
    return NEW(router);
}

void router_close(router *r) {
    free(r->targets.items);
    free(r->overflown.items);
    free(r);
}

bool route_look_up(broker *b, consignment *c, bytes id, fault *f) {
    bool any = id.ptr;
    for (size_t i = 0; i < c->count && !any; i++)
        any = message_has(c->messages[i], FIELD_DEDUP_ID);
    if (!any)
        return true;
    c->keys = memory_alloc((c->count + 1) * sizeof *c->keys);
    for (size_t i = 0; i <= c->count; i++) {
        const message *m = c->messages[i < c->count ? i : 0];
        bytes own = i < c->count ? message_field(m, FIELD_DEDUP_ID) : id;
        c->keys[i] = own.ptr ? repeats_key(b, m, own) : DEDUP_NO_KEY;
    }
    return repeats_look_up(b, c->keys, c->count + 1, f);
}

const dedup_key *route_key(const consignment *c, size_t index) {
    return c->keys && message_has(c->messages[index], FIELD_DEDUP_ID) ? &c->keys[index] : NULL;
}

static bytes route_name(const message *m) {
    return message_field(m, message_has(m, FIELD_ROUTE) ? FIELD_ROUTE : FIELD_DESTINATION);
}

// Fills `router.targets`, and returns the destination that has the policy and the counts.
static queue *resolve(broker *b, const message *m) {
    bytes name = route_name(m);
    queue *q = catalog_find(b, name);
    destination_kind kind = q ? q->kind : destination_kind_of(name);
    queue_list *targets = &b->router->targets;
    targets->count = 0;
    if (kind == DESTINATION_TOPIC)
        return topic_match(b, name, m, targets);
    if (!q && (kind == DESTINATION_TEMPORARY || kind == DESTINATION_SUBSCRIPTION))
        return catalog_ensure(b, kind == DESTINATION_TEMPORARY ? BYTES(GONE_QUEUES)
                                                               : BYTES(OTHER_TOPICS));
    if (!q)
        q = catalog_ensure(b, name);
    ARRAY_PUSH(*targets, q);
    return q;
}

// The destination whose maxDepth the message counts against in each of the targets, or NULL.
static const queue *resolve_bounded(broker *b, const consignment *c, size_t index) {
    const queue *destination = resolve(b, c->messages[index]);
    const dedup_key *key = route_key(c, index);
    bool counts = destination->max_depth && !message_has(c->messages[index], FIELD_ORIGIN) &&
                  !(key && repeats_seen(b, key, false));
    return counts ? destination : NULL;
}

static int64_t room_in(const queue *q, const queue *destination) {
    return (int64_t)destination->max_depth - queue_depth(q) - q->reserved;
}

static bool reserve_room(broker *b, const consignment *c, size_t index, int change, room_use use,
                         fault *f) {
    const queue *destination = resolve_bounded(b, c, index);
    bool fits = true;
    for (size_t i = 0; destination && i < b->router->targets.count; i++) {
        queue *q = b->router->targets.items[i];
        q->reserved += change;
        if (use == ROOM_RESERVE)
            catalog_touch(q); // the commit clears what is reserved
        if (change > 0 && room_in(q, destination) < 0)
            fits = fault_set(f, FAULT_FULL, "%s is full: %s has reached the maxDepth of %" PRIu64,
                             destination->name, q == destination ? "it" : q->name,
                             destination->max_depth);
    }
    return fits;
}

static bool within_queue_limit(broker *b, const consignment *c, fault *f) {
    size_t queues = catalog_queue_count(b);
    for (size_t i = 0; i < c->count && queues + (c->count - i) > QUEUES_MAX; i++) {
        bytes name = route_name(c->messages[i]);
        if (destination_kind_of(name) != DESTINATION_QUEUE || catalog_find(b, name))
            continue;
        if (++queues > QUEUES_MAX)
            return fault_set(f, FAULT_TOO_LARGE,
                             "cannot make %.*s: the limit is %d queues; `moonbean delete` removes "
                             "those that are no longer used",
                             BYTES_QUOTE(name), QUEUES_MAX);
        catalog_ensure(b, name);
    }
    return true;
}

bool route_admit(broker *b, const consignment *c, room_use use, fault *f) {
    if (!within_queue_limit(b, c, f))
        return false;
    bool fits = true;
    size_t counted = 0;
    while (catalog_bounded(b) && fits && counted < c->count)
        fits = reserve_room(b, c, counted++, 1, use, f);
    while ((!fits || use == ROOM_CHECK) && counted > 0)
        reserve_room(b, c, --counted, -1, ROOM_CHECK, f);
    return fits;
}

static void note_overflow(consumer *c, overflow full) {
    for (size_t i = 0; i < c->overflows.count; i++)
        if (c->overflows.items[i].queue == full.queue)
            return;
    if (!c->overflows.count)
        ARRAY_PUSH(c->broker->router->overflown, c);
    ARRAY_PUSH(c->overflows, full);
}

bool route_admit_sends(consumer *sender, const consignment *c, fault *f) {
    broker *b = sender->broker;
    if (!within_queue_limit(b, c, f))
        return false;
    for (size_t index = 0; catalog_bounded(b) && index < c->count; index++) {
        const queue *destination = resolve_bounded(b, c, index);
        for (size_t i = 0; destination && i < b->router->targets.count; i++) {
            queue *q = b->router->targets.items[i];
            q->reserved++;
            catalog_touch(q);
            if (room_in(q, destination) < 0)
                note_overflow(sender, (overflow){q->id, destination->id});
        }
    }
    return true;
}

static queue *still_full(const broker *b, overflow full) {
    queue *q = catalog_find_id(b, full.queue);
    const queue *destination = catalog_find_id(b, full.destination);
    return q && !q->dropped && destination && destination->max_depth && room_in(q, destination) <= 0
               ? q
               : NULL;
}

// Whether `q` gains room only once `goal` is consumed, as far as waiting for room goes.
// NOLINTNEXTLINE(misc-no-recursion): each queue that has a listener is visited once
static bool waits_for(queue *q, const queue *goal) {
    if (q == goal)
        return true;
    if (!q->outlet || q->outlet->visited == q->broker->router->searches)
        return false;
    q->outlet->visited = q->broker->router->searches;
    for (const cursor *k = q->outlet->cursors; k; k = k->sibling) {
        for (const consumer *c = k->consumers; c; c = c->next) {
            for (size_t i = 0; i < c->overflows.count; i++) {
                queue *further = still_full(q->broker, c->overflows.items[i]);
                if (further && waits_for(further, goal))
                    return true;
            }
        }
    }
    return false;
}

const queue *route_awaited_room(consumer *c) {
    for (size_t i = 0; i < c->overflows.count; i++) {
        queue *q = still_full(c->broker, c->overflows.items[i]);
        c->broker->router->searches++;
        if (q && !waits_for(q, c->cursor->queue))
            return q;
    }
    return NULL;
}

void route_review_room(broker *b) {
    router *r = b->router;
    for (size_t index = r->overflown.count; index-- > 0;) {
        consumer *c = r->overflown.items[index];
        for (size_t i = c->overflows.count; i-- > 0;)
            if (!still_full(b, c->overflows.items[i]))
                ARRAY_REMOVE(c->overflows, i);
        if (!c->overflows.count)
            ARRAY_REMOVE(r->overflown, index);
        if (!route_awaited_room(c))
            cursor_wake_consumer(c);
    }
}

void route_forget_consumer(consumer *c) {
    router *r = c->broker->router;
    for (size_t i = r->overflown.count; i-- > 0;)
        if (r->overflown.items[i] == c)
            ARRAY_REMOVE(r->overflown, i);
}

static void enqueue(queue *q, segment *s) {
    cursor_offer(q, packer_enqueue(q, s)->key, BIT(s->count - 1));
}

void route_to(queue *q, message *m) {
    enqueue(q, packer_pack(q->broker, q, m));
}

void route_drop_duplicate(broker *b, message *m) {
    resolve(b, m)->tally.duplicates++;
    free(m);
}

segment *route_message(broker *b, message *m, const dedup_key *key) {
    if (key && repeats_seen(b, key, true)) {
        route_drop_duplicate(b, m);
        return NULL;
    }
    queue *destination = resolve(b, m);
    const queue_list *targets = &b->router->targets;
    destination->tally.enqueued += !targets->count || destination->kind == DESTINATION_TOPIC;
    if (!targets->count) {
        destination->unwanted++;
        catalog_touch(destination);
        free(m);
        return NULL;
    }
    // What one subscription alone wants goes with its other messages, and not among others'.
    segment *s = packer_pack(b, targets->count == 1 ? targets->items[0] : NULL, m);
    packer_gauge(b)->waiting += targets->count;
    for (size_t i = 0; i < targets->count; i++)
        enqueue(targets->items[i], s);
    return s;
}
