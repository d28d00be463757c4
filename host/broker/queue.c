#include "broker/queue.h"

#include "broker/pending.h"

queue *queue_find(broker *b, bytes name) {
    queue *q = b->last_found;
    if (q && bytes_equal(queue_name(q), name))
        return q;
    HASH_FIND(by_name, b->by_name, name.ptr, name.len, q);
    return b->last_found = q;
}

queue *queue_find_id(broker *b, int64_t id) {
    queue *q;
    HASH_FIND(by_id, b->by_id, &id, sizeof id, q);
    return q;
}

// A queue with no name is one that has been dropped.
static queue *add(broker *b, int64_t id, bytes name) {
    queue *q = NEW(queue);
    q->broker = b;
    q->id = id;
    q->name = memory_text(name.ptr ? name : BYTES(""));
    q->name_length = name.len;
    q->kind = destination_kind_of(queue_name(q));
    q->dropped = !name.ptr;
    HASH_ADD(by_id, b->by_id, id, sizeof q->id, q);
    if (q->dropped)
        ARRAY_PUSH(b->dropped, q);
    else
        HASH_ADD_KEYPTR(by_name, b->by_name, q->name, q->name_length, q);
    if (q->kind == DESTINATION_SUBSCRIPTION)
        ARRAY_PUSH(b->subscriptions, q);
    b->topic_count += q->kind == DESTINATION_TOPIC;
    for (int lane = 0; lane < LANE_COUNT; lane++)
        q->last_stored[lane] = -1;
    if (id > b->last_queue_id)
        b->last_queue_id = id;
    return q;
}

queue *queue_ensure(broker *b, bytes name) {
    queue *q = queue_find(b, name);
    return q ? q : add(b, b->last_queue_id + 1, name);
}

static void replace_text(char **text, bytes replacement) {
    free(*text);
    *text = memory_text(replacement);
}

void queue_set_error(queue *q, bytes error) {
    replace_text(&q->last_error, error);
}

void queue_subscribe(queue *q, const char *topic, const char *selector_text, selector *compiled) {
    if (bytes_equal(bytes_of(q->topic), bytes_of(topic)) &&
        bytes_equal(bytes_of(q->selector_text), bytes_of(selector_text))) {
        selector_free(compiled);
        return;
    }
    replace_text(&q->topic, bytes_of(topic));
    replace_text(&q->selector_text, bytes_of(selector_text));
    selector_free(q->selector);
    q->selector = compiled;
    q->broker->subscription_version++;
    if (!q->ephemeral) {
        q->row_changed = true;
        pending_queue(q);
    }
}

static bool remember_error(const ledger_retry *row, void *user) {
    queue_set_error(user, row->error);
    return false;
}

typedef struct {
    broker *broker;
    fault *fault;
    bool failed;
} loading;

static bool load_queue(const ledger_queue *row, void *user) {
    loading *l = user;
    queue *q = add(l->broker, row->id, row->name);
    q->has_row = true;
    q->saved = row->counts;
    q->last_position = row->counts.position;
    for (int lane = 0; lane < LANE_COUNT && q->saved.depth; lane++)
        q->last_stored[lane] = LANE_START(lane) | q->last_position;
    q->topic = memory_text(row->topic);
    q->selector_text = memory_text(row->selector);
    fault cause;
    if (!q->dropped && row->selector.ptr &&
        !(q->selector = selector_compile(row->selector, &cause)))
        l->failed = !fault_set(l->fault, cause.code, "the selector of %s: %s", q->name, cause.text);
    else if (q->saved.retrying)
        l->failed =
            !ledger_each_retry(l->broker->ledger, q->id, 0, INT64_MAX, remember_error, q, l->fault);
    return !l->failed;
}

bool queue_load_all(broker *b, fault *f) {
    loading l = {b, f, false};
    b->subscription_version = 1;
    return ledger_each_queue(b->ledger, load_queue, &l, f) && !l.failed;
}

#define FORGET(array, q)                                                                           \
    for (size_t i = (array).count; i-- > 0;) {                                                     \
        if ((array).items[i] == (q)) {                                                             \
            ARRAY_REMOVE(array, i);                                                                \
            break;                                                                                 \
        }                                                                                          \
    }

void queue_drop(queue *q) {
    broker *b = q->broker;
    HASH_DELETE(by_name, b->by_name, q);
    b->last_found = NULL;
    if (q->kind == DESTINATION_SUBSCRIPTION) {
        FORGET(b->subscriptions, q)
        b->subscription_version++;
    }
    q->dropped = true;
    q->row_changed = q->has_row || q->in_commit;
    ARRAY_PUSH(b->dropped, q);
    pending_queue(q);
}

queue *queue_next_to_erase(broker *b) {
    queue *stored = NULL;
    for (size_t i = b->dropped.count; i-- > 0;) {
        queue *q = b->dropped.items[i];
        if (q->runs.count || q->dirty || q->in_commit)
            continue;
        if (q->has_row)
            stored = q;
        else
            queue_free(q);
    }
    return stored;
}

void queue_free(queue *q) {
    broker *b = q->broker;
    HASH_DELETE(by_id, b->by_id, q);
    if (q->dropped)
        FORGET(b->dropped, q)
    if (q->census.asked)
        FORGET(b->counting, q)
    if (q->saved.retrying)
        scratch_discard(b->scratch, -q->id);
    selector_free(q->selector);
    void *blocks[] = {q->name,
                      q->expiry_queue,
                      q->topic,
                      q->last_error,
                      q->selector_text,
                      q->runs.items,
                      q->audience.plain.items,
                      q->audience.indexed.items,
                      q};
    for (size_t i = 0; i < COUNT_OF(blocks); i++)
        free(blocks[i]);
}

void queue_free_all(broker *b) {
    HASH_CLEAR(by_name, b->by_name);
    while (b->by_id)
        queue_free(b->by_id);
    free(b->subscriptions.items);
    free(b->dropped.items);
    free(b->dirty.items);
    free(b->targets.items);
    free(b->counting.items);
}
