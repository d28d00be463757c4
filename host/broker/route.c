#include "broker/route.h"

#include "base/clock.h"
#include "broker/pending.h"
#include "broker/queue.h"
#include "broker/quota.h"
#include "broker/run.h"
#include "broker/topic.h"
#include "broker/view.h"

#include <inttypes.h>

static bytes route_name(const message *m) {
    return message_field(m, message_has(m, FIELD_ROUTE) ? FIELD_ROUTE : FIELD_DESTINATION);
}

// Fills `b->targets`, and returns the destination that has the policy and the counts.
static queue *resolve(broker *b, const message *m) {
    bytes name = route_name(m);
    queue *q = queue_find(b, name);
    destination_kind kind = q ? q->kind : destination_kind_of(name);
    b->targets.count = 0;
    if (kind == DESTINATION_TOPIC)
        return topic_match(b, name, m);
    if (!q && (kind == DESTINATION_TEMPORARY || kind == DESTINATION_SUBSCRIPTION))
        return queue_ensure(b, kind == DESTINATION_TEMPORARY ? BYTES(GONE_QUEUES)
                                                             : BYTES(OTHER_TOPICS));
    if (!q)
        q = queue_ensure(b, name);
    ARRAY_PUSH(b->targets, q);
    return q;
}

bool route_seen(broker *b, const message *m, bytes id, bool remember) {
    bytes scope = message_field(m, FIELD_DESTINATION);
    if (message_has(m, FIELD_ROUTE)) {
        b->text.len = 0;
        buffer_append(&b->text, message_field(m, FIELD_ROUTE));
        buffer_put(&b->text, '\0');
        buffer_append(&b->text, scope);
        scope = buffer_bytes(&b->text);
    }
    dedup_entry entry = dedup_prepare(b->dedup, scope, id);
    int64_t now_ms = clock_steady_ms();
    bool seen = dedup_seen(b->dedup, &entry, now_ms);
    if (remember && !seen)
        dedup_remember(b->dedup, entry, now_ms);
    return seen;
}

static bool repeated(broker *b, const message *m, bool remember) {
    return message_has(m, FIELD_DEDUP_ID) &&
           route_seen(b, m, message_field(m, FIELD_DEDUP_ID), remember);
}

// Adds `change` to what is reserved wherever the message would count against a maxDepth.
static bool reserve_room(broker *b, const message *m, const queue *leaving, int change,
                         bool lasting, fault *f) {
    const queue *destination = resolve(b, m);
    if (!destination->max_depth || message_has(m, FIELD_ORIGIN) || repeated(b, m, false))
        return true;
    bool fits = true;
    for (size_t i = 0; i < b->targets.count; i++) {
        queue *q = b->targets.items[i];
        q->reserved += change;
        if (lasting)
            pending_queue(q); // the commit clears what is reserved
        if (change > 0 &&
            queue_depth(q) + q->reserved - (q == leaving) > (int64_t)destination->max_depth)
            fits = fault_set(f, FAULT_FULL, "%s is full: %s has reached the maxDepth of %" PRIu64,
                             destination->name, q == destination ? "it" : q->name,
                             destination->max_depth);
    }
    return fits;
}

static bool within_queue_limit(broker *b, message *const *messages, size_t count, fault *f) {
    size_t queues = HASH_CNT(by_name, b->by_name) - b->topic_count;
    for (size_t i = 0; i < count && queues + (count - i) > QUEUES_MAX; i++) {
        bytes name = route_name(messages[i]);
        if (destination_kind_of(name) != DESTINATION_QUEUE || queue_find(b, name))
            continue;
        if (++queues > QUEUES_MAX)
            return fault_set(f, FAULT_TOO_LARGE, "cannot make %.*s: the limit is %d queues",
                             BYTES_QUOTE(name), QUEUES_MAX);
        queue_ensure(b, name);
    }
    return true;
}

bool route_admit(broker *b, message *const *messages, size_t count, const queue *leaving,
                 bool reserve, fault *f) {
    if (!within_queue_limit(b, messages, count, f))
        return false;
    bool fits = true;
    size_t counted = 0;
    while (b->bounded && fits && counted < count)
        fits = reserve_room(b, messages[counted++], leaving, 1, reserve, f);
    while ((!fits || !reserve) && counted > 0)
        reserve_room(b, messages[--counted], leaving, -1, false, f);
    return fits;
}

// The segment that takes the message, from the open ones of a queue or of all topics. The messages
// of a segment share a priority and a delay, so that reading a lane wastes nothing.
static segment *open_segment(broker *b, segment **open, const message *m) {
    // The extra millisecond makes up for the clock's rounding down.
    int64_t due_ms =
        m->delivery_time_ms > m->timestamp_ms ? m->delivery_time_ms + m->skew_ms + 1 : 0;
    segment **at = &open[due_ms ? LANE_COUNT : m->priority];
    segment *s = *at;
    if (s && s->count < SEGMENT_SLOTS && s->size + m->size <= SEGMENT_BYTES &&
        s->due_ms == due_ms && s->messages[0]->priority == m->priority)
        return s;
    if (s)
        s->open_at = NULL;
    s = *at = segment_new(++b->last_segment_id);
    s->open_at = at;
    s->due_ms = due_ms;
    ARRAY_PUSH(b->open.segments, s);
    return s;
}

void route_close_segments(broker *b) {
    for (size_t i = 0; i < b->open.segments.count; i++) {
        segment *s = b->open.segments.items[i];
        if (s->open_at)
            *s->open_at = NULL;
    }
}

// Adds the segment's last message to the end of its lane.
static void enqueue(queue *q, segment *s) {
    unsigned slot = s->count - 1;
    int lane = LANE_COUNT - 1 - s->messages[slot]->priority + (s->due_ms ? LANE_COUNT : 0);
    run **tail = &q->tails[s->due_ms ? LANE_COUNT : lane];
    if (!*tail || (*tail)->segment != s) {
        *tail = run_new(q, lane, s);
        ARRAY_PUSH(q->broker->open.runs, *tail);
        pending_queue(q);
    }
    (*tail)->present |= BIT(slot);
    q->fresh++;
    q->enqueued++;
    view_offer(q, (*tail)->key, BIT(slot));
}

static segment *pack(broker *b, segment **open, message *m) {
    segment *s = open_segment(b, open, m);
    s->messages[s->count++] = m;
    s->size += m->size;
    s->owned |= !message_has(m, FIELD_SOURCE);
    quota_arrive(b, s, m);
    b->fresh_bytes += m->size;
    if (b->fresh_bytes > CONGESTED_BYTES)
        b->congested = true;
    return s;
}

void route_to(queue *q, message *m) {
    enqueue(q, pack(q->broker, q->open, m));
}

void route_drop_duplicate(broker *b, message *m) {
    resolve(b, m)->duplicates++;
    free(m);
}

segment *route_message(broker *b, message *m, bool dedup) {
    if (dedup && repeated(b, m, true)) {
        route_drop_duplicate(b, m);
        return NULL;
    }
    queue *destination = resolve(b, m);
    if (b->targets.count == 0) {
        destination->enqueued++;
        destination->unwanted++;
        pending_queue(destination);
        free(m);
        return NULL;
    }
    destination->enqueued += destination->kind == DESTINATION_TOPIC;
    // What one subscription alone wants goes with its other messages, and not among others'.
    segment *s = pack(b, b->targets.count == 1 ? b->targets.items[0]->open : b->open_topics, m);
    for (size_t i = 0; i < b->targets.count; i++)
        enqueue(b->targets.items[i], s);
    return s;
}
