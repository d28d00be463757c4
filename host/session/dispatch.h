// Delivers to one client within its credit, and holds each delivery until it is settled.
// Settlements go to the intake, which must hold no messages then.
#pragma once

#include "broker/delivery/consumer.h"
#include "session/client.h"
#include "session/receipts.h"

typedef struct dispatch dispatch;
// One subscription's consumer, credit and unacknowledged deliveries.
typedef struct dispatch_target dispatch_target;

// Both must outlive it.
dispatch *dispatch_open(const client *c, receipts *r);
// Gives back what will never be written. Remove the targets first.
void dispatch_close(dispatch *d);
// Acknowledges what ACK_WHEN_WRITTEN has had written, and delivers more.
void dispatch_proceed(dispatch *d);
// Submits the settlements that the intake holds.
void dispatch_submit(dispatch *d);
// Whether a browser could not read its queue. The client has been told, and the session must end.
bool dispatch_failed(const dispatch *d);
// Delivers nothing more.
void dispatch_stop(dispatch *d);

// Attaches a consumer, after filling in the options' `ready` and `user`; or opens a browser.
dispatch_target *dispatch_add(dispatch *d, const subscription_request *request,
                              consumer_options *options, fault *f);
// Delivers no more to it. Returns whether its queue has a consumer that goes on.
bool dispatch_retire(dispatch_target *t);
// How many of its deliveries await an acknowledgement, or the end of a transaction.
size_t dispatch_unsettled(const dispatch_target *t);
// Gives back what is unacknowledged. The consumer is detached once no transaction, and no output,
// holds one of its deliveries.
void dispatch_remove(dispatch_target *t, outcome unacknowledged);
held_delivery *dispatch_find_number(const dispatch_target *t, uint64_t number);
held_delivery *dispatch_find_message(const dispatch_target *t, bytes message_id);

// Moves the deliveries that an acknowledgement of `last` covers to the end of the list `decided`,
// and gives back their credit. Returns the memory that they hold.
size_t dispatch_decide(held_delivery *last, outcome result, held_delivery **decided);
// Adds them to the intake, and leaves the list as it is.
void dispatch_settle(const held_delivery *decided);
// Frees a list that has been settled.
void dispatch_release(held_delivery *decided);
// Makes a list unacknowledged again.
void dispatch_restore(held_delivery *decided);
