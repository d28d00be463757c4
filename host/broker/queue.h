// The broker's queues, topics and subscriptions, by name and by id.
#pragma once

#include "broker/state.h"

// Producers cannot make more queues than this. Topics past theirs share one set of counts.
#define QUEUES_MAX 100000
#define TOPICS_MAX 10000
// Where messages are counted that were sent to an unlisted topic, or a temporary queue that is
// gone.
#define OTHER_TOPICS "/topic/#"
#define GONE_QUEUES "/temp-queue/#"

// Reads the queues in, as the broker opens.
bool queue_load_all(broker *b, fault *f);
void queue_free_all(broker *b);

queue *queue_find(broker *b, bytes name);
queue *queue_find_id(broker *b, int64_t id);
// Finds it or makes it.
queue *queue_ensure(broker *b, bytes name);
// Sets what a subscription takes. Takes the compiled selector.
void queue_subscribe(queue *q, const char *topic, const char *selector_text, selector *compiled);
// Frees its name at once. Its messages are erased over the commits that follow.
void queue_drop(queue *q);
// A dropped queue that nothing uses any more, or NULL.
queue *queue_next_to_erase(broker *b);
void queue_free(queue *q);
void queue_set_error(queue *q, bytes error);
