// The broker's queues, topics and subscriptions, by name and by id.
#pragma once

#include "broker/queues/queue.h"

// Producers cannot make more queues than this. Topics past theirs share one set of counts.
#define QUEUES_MAX 100000
#define TOPICS_MAX 10000
// Where messages are counted that were sent to an unlisted topic, or a temporary queue that is
// gone.
#define OTHER_TOPICS "/topic/#"
#define GONE_QUEUES "/temp-queue/#"

struct catalog *catalog_open(void);
// Free every queue first.
void catalog_close(struct catalog *c);
// Reads the queues in, as the broker opens. It needs no lock.
bool catalog_load(broker *b, fault *f);

queue *catalog_find(broker *b, bytes name);
queue *catalog_find_id(const broker *b, int64_t id);
// Finds it or makes it.
queue *catalog_ensure(broker *b, bytes name);
// The queue with the next id, dropped or not. 0 starts from the first.
queue *catalog_after(const broker *b, int64_t id);
queue *catalog_next(const queue *q);
int64_t catalog_last_id(const broker *b);
size_t catalog_queue_count(const broker *b);
size_t catalog_topic_count(const broker *b);
// `*version` changes whenever one of them does.
const queue_list *catalog_subscriptions(const broker *b, uint64_t *version);
const queue_list *catalog_dropped(const broker *b);

// Replaces every destination's policy.
void catalog_declare(broker *b, const destination_policy *policies, size_t count);
// Whether any has a maxDepth.
bool catalog_bounded(const broker *b);
// Sets what a subscription takes. Takes the compiled selector.
void catalog_subscribe(queue *q, const char *topic, const char *selector_text, selector *compiled);
// The queue's row may have to be written.
void catalog_touch(queue *q);
// Those that have been touched. The commit that takes them empties the list.
queue_list *catalog_touched(broker *b);
// Frees its name at once, but for its policy. Its messages are erased by the commits that follow.
void catalog_drop(queue *q);
// Its outlet must be gone.
void catalog_free(queue *q);
