// One client's subscriptions: their ids, their names in the broker, and its right to them.
//
// A subscription that ends with deliveries unacknowledged drains: it gets no more, and the client
// can still settle those. They are given back when the client subscribes to the same id or source
// again, when its session ends, or when it has settled none for the peer's `stall_ms` and the queue
// has another consumer.
#pragma once

#include "session/dispatch.h"

typedef struct subscriptions subscriptions;

// Both must outlive it.
subscriptions *subscriptions_open(client *c, dispatch *d);
// Remove them all first.
void subscriptions_close(subscriptions *all);
bool subscriptions_add(subscriptions *all, const subscription_request *request, fault *f);
// Subscribes to one of the client's temporary queues, unless something does already. The client's
// own subscription to it takes this one's place.
bool subscriptions_expect_reply(subscriptions *all, bytes queue, fault *f);
// See session_unsubscribe.
bool subscriptions_remove(subscriptions *all, const subscription_request *request, fault *f);
// Forgets those that have drained. The intake must be empty.
void subscriptions_tidy(subscriptions *all);
void subscriptions_remove_all(subscriptions *all, outcome unacknowledged);
bool subscriptions_browses(const subscriptions *all, bytes id);
// Whether the user may still consume from all of them.
bool subscriptions_allowed(subscriptions *all, fault *f);
held_delivery *subscriptions_find_number(const subscriptions *all, bytes id, uint64_t number);
// Searches them all, unless one has this id.
held_delivery *subscriptions_find_message(const subscriptions *all, bytes id, bytes message_id);
