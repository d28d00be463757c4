// A consumer that takes batches gathers messages in flight, by key, until a batch is full or due.
//
//   forming --> ready --> running --> settled
//                 ^---- split ----/
//
// A batch is handed out as a chain of deliveries. If it fails it is retried whole. If it fails
// again, or may not be retried, it comes back at once in pieces, until what fails is a single
// message.
#pragma once

#include "broker/delivery/outlet.h"

// With `strict`, nothing overtakes a retry. The consumer gets a gate, which a batch passes as one.
batcher *batcher_open(consumer *c, const batch_policy *policy, bool strict);
void batcher_close(batcher *all);
// The train of the messages in its forming batches.
uint64_t batcher_train(const batcher *all);
// Takes over a message that its consumer has just found. Returns whether that made a batch ready.
bool batcher_add(batcher *all, flight *fl);
// Follows a round of those, and returns whether a batch became ready by being due. `exhausted` says
// that no more messages are to be had now.
bool batcher_end_round(batcher *all, bool exhausted);
// The first of the next chain that the gate admits, or NULL.
flight *batcher_take(batcher *all);
// Has the consumer woken when a batch falls due. Returns false if it should search again first.
bool batcher_rest(batcher *all);
// It keeps no messages until the next batcher_take.
void batcher_pause(batcher *all);
// Puts back, at no cost, every message that is not running.
void batcher_give_back(batcher *all);
// The same for each of the queue's consumers.
void batch_give_back_all(queue *q);

// Whether a message would join this forming batch, and so may follow those of its group there.
bool batch_is_for(const batch *b, const claim *c, unsigned slot);
// flight_stale, for a running chain or a lone flight.
bool batch_is_stale(const flight *first);
// The same for flight_settle. OUTCOME_RETURNED may mean that it has been split.
outcome batch_settle(flight *first, const verdict *v);
// Returns a running chain or a lone flight, but for these of its flights, which are in its order.
// The caller ends those.
void batch_return_but(flight *first, flight *const *spared, size_t count);
