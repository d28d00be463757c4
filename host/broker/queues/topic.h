// Which subscriptions want a published message.
#pragma once

#include "broker/queues/queue.h"

// Adds them to `targets`, and returns the topic that counts the message.
queue *topic_match(broker *b, bytes name, const message *m, queue_list *targets);
