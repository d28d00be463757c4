#include "broker/queues/topic.h"

#include "broker/queues/catalog.h"

static int by_hash(const void *left, const void *right) {
    uint64_t a = ((const indexed_subscription *)left)->hash;
    uint64_t b = ((const indexed_subscription *)right)->hash;
    return (a > b) - (a < b);
}

// Subscriptions that each want their own value of one property are found by that value, so that a
// thousand of them cost about as much as one.
static void index_audience(audience *a, const queue_list *subscriptions, bytes name) {
    a->plain.count = a->indexed.count = 0;
    a->property = NO_BYTES;
    for (size_t i = 0; i < subscriptions->count; i++) {
        queue *q = subscriptions->items[i];
        if (!q->topic ||
            !destination_matches(destination_name(bytes_of(q->topic)), destination_name(name)))
            continue;
        bytes property;
        uint64_t key;
        if (q->selector && selector_requires(q->selector, &property, &key) &&
            (!a->property.ptr || bytes_equal(a->property, property))) {
            a->property = property;
            ARRAY_PUSH(a->indexed, (indexed_subscription){key, q});
        } else {
            ARRAY_PUSH(a->plain, q);
        }
    }
    if (a->indexed.count)
        qsort(a->indexed.items, a->indexed.count, sizeof *a->indexed.items, by_hash);
}

static void consider(queue_list *targets, queue *subscription, const message *m) {
    if (!subscription->selector || selector_matches(subscription->selector, m, 1))
        ARRAY_PUSH(*targets, subscription);
}

static void consider_indexed(queue_list *targets, const audience *a, uint64_t key,
                             const message *m) {
    indexed_subscription wanted = {key, NULL};
    const indexed_subscription *first = a->indexed.items, *end = first + a->indexed.count;
    const indexed_subscription *at = bsearch(&wanted, first, a->indexed.count, sizeof *at, by_hash);
    while (at && at > first && at[-1].hash == wanted.hash)
        at--;
    for (; at && at < end && at->hash == wanted.hash; at++)
        consider(targets, at->subscription, m);
}

queue *topic_match(broker *b, bytes name, const message *m, queue_list *targets) {
    queue *topic =
        catalog_topic_count(b) < TOPICS_MAX ? catalog_ensure(b, name) : catalog_find(b, name);
    if (!topic) {
        topic = catalog_ensure(b, BYTES(OTHER_TOPICS));
        topic->audience.version = 0;
    }
    audience *a = &topic->audience;
    uint64_t version;
    const queue_list *subscriptions = catalog_subscriptions(b, &version);
    if (a->version != version)
        index_audience(a, subscriptions, name);
    a->version = version;
    for (size_t i = 0; i < a->plain.count; i++)
        consider(targets, a->plain.items[i], m);
    uint64_t keys[2];
    size_t key_count = a->indexed.count ? selector_keys(message_property(m, a->property), keys) : 0;
    for (size_t i = 0; i < key_count; i++)
        consider_indexed(targets, a, keys[i], m);
    return topic;
}
