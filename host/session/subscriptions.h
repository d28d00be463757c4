// One client's subscriptions: their ids, their names in the broker, and its right to them.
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
// Removes the one with this id, or else the one to this destination. Either may be absent.
bool subscriptions_remove(subscriptions *all, bytes id, bytes destination);
void subscriptions_remove_all(subscriptions *all, outcome unacknowledged);
bool subscriptions_delete_durable(subscriptions *all, bytes name, fault *f);
// Whether the user may still consume from all of them.
bool subscriptions_allowed(subscriptions *all, fault *f);
held_delivery *subscriptions_find_number(const subscriptions *all, bytes id, uint64_t number);
// Searches them all, unless one has this id.
held_delivery *subscriptions_find_message(const subscriptions *all, bytes id, bytes message_id);
