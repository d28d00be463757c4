#include "broker/queues/catalog.h"

#include "broker/agenda.h"

#include <assert.h>

typedef struct catalog {
    queue *by_name, *by_id; // the second is in order of id, and has the dropped ones too
    queue *last_found;
    queue_list subscriptions, dropped, touched;
    uint64_t version;
    size_t topic_count;
    int64_t last_id;
    bool bounded;
} catalog;

catalog *catalog_open(void) {
    catalog *c = NEW(catalog);
    c->version = 1;
    return c;
}

void catalog_close(catalog *c) {
    assert(!c->by_id);
    free(c->subscriptions.items);
    free(c->dropped.items);
    free(c->touched.items);
    free(c);
}

queue *catalog_find(broker *b, bytes name) {
    catalog *c = b->catalog;
    queue *q = c->last_found;
    if (q && bytes_equal(queue_name(q), name))
        return q;
    HASH_FIND(by_name, c->by_name, name.ptr, name.len, q);
    return c->last_found = q;
}

queue *catalog_find_id(const broker *b, int64_t id) {
    queue *q;
    HASH_FIND(by_id, b->catalog->by_id, &id, sizeof id, q);
    return q;
}

queue *catalog_next(const queue *q) {
    return q->by_id.next;
}

queue *catalog_after(const broker *b, int64_t id) {
    queue *q = catalog_find_id(b, id);
    for (q = q ? q : b->catalog->by_id; q && q->id <= id;)
        q = catalog_next(q);
    return q;
}

int64_t catalog_last_id(const broker *b) {
    return b->catalog->last_id;
}

size_t catalog_queue_count(const broker *b) {
    return HASH_CNT(by_name, b->catalog->by_name) - b->catalog->topic_count;
}

size_t catalog_topic_count(const broker *b) {
    return b->catalog->topic_count;
}

const queue_list *catalog_subscriptions(const broker *b, uint64_t *version) {
    *version = b->catalog->version;
    return &b->catalog->subscriptions;
}

const queue_list *catalog_dropped(const broker *b) {
    return &b->catalog->dropped;
}

// A queue with no name is one that has been dropped.
static queue *add(broker *b, int64_t id, bytes name) {
    catalog *c = b->catalog;
    queue *q = NEW(queue);
    q->broker = b;
    q->id = c->last_id = id;
    q->name = memory_text(name.ptr ? name : BYTES(""));
    q->name_length = name.len;
    q->kind = destination_kind_of(queue_name(q));
    q->dropped = !name.ptr;
    HASH_ADD(by_id, c->by_id, id, sizeof q->id, q);
    if (q->dropped)
        ARRAY_PUSH(c->dropped, q);
    else
        HASH_ADD_KEYPTR(by_name, c->by_name, q->name, q->name_length, q);
    if (q->kind == DESTINATION_SUBSCRIPTION)
        ARRAY_PUSH(c->subscriptions, q);
    c->topic_count += q->kind == DESTINATION_TOPIC;
    for (int lane = 0; lane < LANE_COUNT; lane++)
        q->last_stored[lane] = -1;
    return q;
}

queue *catalog_ensure(broker *b, bytes name) {
    queue *q = catalog_find(b, name);
    return q ? q : add(b, b->catalog->last_id + 1, name);
}

// The new text may be the old.
static void replace_text(char **text, bytes replacement) {
    char *copy = memory_text(replacement);
    free(*text);
    *text = copy;
}

static void set_policy(queue *q, uint64_t max_depth, const char *expiry_queue) {
    q->max_depth = max_depth;
    replace_text(&q->expiry_queue, bytes_of(expiry_queue));
    q->broker->catalog->bounded |= max_depth > 0;
}

void catalog_declare(broker *b, const destination_policy *policies, size_t count) {
    b->catalog->bounded = false;
    for (queue *q = b->catalog->by_id; q; q = catalog_next(q))
        if (q->max_depth || q->expiry_queue)
            set_policy(q, 0, NULL);
    for (const destination_policy *p = policies; p < policies + count; p++)
        set_policy(catalog_ensure(b, bytes_of(p->destination)), p->max_depth, p->expiry_queue);
}

bool catalog_bounded(const broker *b) {
    return b->catalog->bounded;
}

void catalog_touch(queue *q) {
    if (!q->dirty)
        ARRAY_PUSH(q->broker->catalog->touched, q);
    q->dirty = true;
    agenda_note(q->broker);
}

queue_list *catalog_touched(broker *b) {
    return &b->catalog->touched;
}

void catalog_subscribe(queue *q, const char *topic, const char *selector_text, selector *compiled) {
    if (bytes_equal(bytes_of(q->topic), bytes_of(topic)) &&
        bytes_equal(bytes_of(q->selector_text), bytes_of(selector_text))) {
        selector_free(compiled);
        return;
    }
    replace_text(&q->topic, bytes_of(topic));
    replace_text(&q->selector_text, bytes_of(selector_text));
    selector_free(q->selector);
    q->selector = compiled;
    q->broker->catalog->version++;
    if (!q->ephemeral) {
        q->row_changed = true;
        catalog_touch(q);
    }
}

typedef struct {
    broker *broker;
    fault *fault;
    bool failed;
} loading;

static bool load_queue(const queue_row *row, void *user) {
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
        !(q->selector = selector_compile_stored(row->selector, &cause)))
        l->failed = !fault_set(l->fault, cause.code, "the selector of %s: %s", q->name, cause.text);
    return !l->failed;
}

bool catalog_load(broker *b, fault *f) {
    loading l = {b, f, false};
    return queue_tables_each_queue(b->tables, load_queue, &l, f) && !l.failed;
}

static void remove_from(queue_list *list, const queue *q) {
    size_t i = list->count - 1;
    while (list->items[i] != q)
        i--;
    ARRAY_REMOVE(*list, i);
}

static void forget_name(queue *q) {
    catalog *c = q->broker->catalog;
    HASH_DELETE(by_name, c->by_name, q);
    c->last_found = NULL;
    c->topic_count -= q->kind == DESTINATION_TOPIC;
}

void catalog_drop(queue *q) {
    catalog *c = q->broker->catalog;
    forget_name(q);
    if (q->kind == DESTINATION_SUBSCRIPTION) {
        remove_from(&c->subscriptions, q);
        c->version++;
    }
    q->dropped = true;
    q->row_changed = q->has_row || q->in_commit;
    ARRAY_PUSH(c->dropped, q);
    catalog_touch(q);
    if (q->max_depth || q->expiry_queue)
        set_policy(catalog_ensure(q->broker, queue_name(q)), q->max_depth, q->expiry_queue);
}

void catalog_free(queue *q) {
    catalog *c = q->broker->catalog;
    assert(!q->outlet);
    HASH_DELETE(by_id, c->by_id, q);
    if (q->dropped)
        remove_from(&c->dropped, q);
    else
        forget_name(q);
    selector_free(q->selector);
    void *blocks[] = {q->name,
                      q->expiry_queue,
                      q->topic,
                      q->selector_text,
                      q->claims.items,
                      q->audience.plain.items,
                      q->audience.indexed.items,
                      q};
    for (size_t i = 0; i < COUNT_OF(blocks); i++)
        free(blocks[i]);
}
