// Consumers: listeners, remote subscribers and forwarders all take messages the same way. These
// functions take the lock themselves.
#pragma once

#include "broker/types.h"

typedef struct consumer consumer;

// Strings are copied.
typedef struct {
    const char *name;         // for status and dead letters
    const char *destination;  // canonical, a topic pattern, or an inbound or outbound queue.
                              // A temporary queue exists while it has a consumer
    const char *selector;     // or NULL
    const char *subscription; // a topic subscription's identity; NULL for a private one
    bool durable, shared;     // of that subscription
    bool remote;              // gets stored messages only, and outlives a listener's lost work
    bool strict;              // takes nothing while one of its messages awaits a retry
    int64_t holder;           // names a strict consumer on disk; 0 for consumer_holder of its name
    retry_policy retry;
    limit_policy limits; // for a listener. With a key, `strict` applies to each of its values
    batch_policy batch;
    const char *dead_letter_queue; // canonical, or NULL for DLQ.<destination name>
    consumer *replaces;            // its subscription may be taken over; detach it afterwards
    // Called once after consumer_take has returned NULL, when it is worth calling again: perhaps
    // from inside that very call, if it stopped part of the way through a long search.
    void (*ready)(void *user);
    void *user;
} consumer_options;

// What the retries that a strict consumer of this name waits for are marked with. Never 0.
int64_t consumer_holder(bytes name);
// A new durable subscription is on disk once a later submission is confirmed.
// Call consumer_take first: `ready` is not called before that.
consumer *consumer_attach(broker *b, const consumer_options *options, fault *f);
// It will take no more, and stays only to settle its deliveries. Another may have its subscription
// meanwhile, and one that would end with it stops collecting. Returns whether its queue has a
// consumer that is not retired, and may be called again to ask.
bool consumer_retire(consumer *c);
// Settle its deliveries first. `ready` is not called after this returns.
void consumer_detach(consumer *c);
// The next message in order, or NULL. It may read the disk, but never waits for a commit, nor for
// the writer unless a listener is to get a timer's message. A listener whose sends have passed a
// maxDepth gets none until there is room again, and nor does one that its limits hold. For those, a
// delivery is a call until it is settled.
delivery *consumer_take(consumer *c);
// The same, for one who will handle it after `last`, which it still holds. Deliveries that are
// joined in this way are a train, and may be several of one group. Settle a train in order. Once
// one of it is retried or returned, return the later ones of its group, or all if the consumer is
// strict.
delivery *consumer_take_after(consumer *c, delivery *last);
// Says that the listener of this name has stopped taking messages, so it keeps none for its
// batches.
void consumer_pause(broker *b, const char *name);
