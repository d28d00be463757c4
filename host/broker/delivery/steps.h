// The results of ctx:step, for messages in the broker's queues. A result joins the next commit, so
// any number of handlers share one. The commit that finishes a message deletes its results, or
// hands them to its dead letter; retrying that hands them back.
#pragma once

#include "broker/delivery/flight.h"

// As the broker opens, without the lock, once the catalog is loaded.
struct steps *steps_open(broker *b, fault *f);
// Accepts NULL.
void steps_close(struct steps *s);

// Whether the dead letter of a lent message would go to its lender. Call it without the lock.
bool steps_letter_would_leave(broker *b, const delivery *d);
// These two are for a handler whose message is on disk. Call them without the lock or the writer.
bool steps_read(broker *b, const delivery *d, step_visitor *visit, void *user, fault *f);
// Returns once the result is committed.
bool steps_store(broker *b, const delivery *d, bytes name, bytes result, fault *f);

// A commit calls these in turn. The first needs the lock, and comes before the outputs are routed.
void steps_take(broker *b, const settlements *settled);
bool steps_write(broker *b, const queue_list *erasing, fault *f);
