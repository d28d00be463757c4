// A temporary queue on which a client with no session waits for one reply. All of this runs on the
// loop's thread. It never waits for the writer or for a commit.
#pragma once

#include "broker/broker.h"

typedef struct reply_queue reply_queue;

// `reply` lasts for the call, and is NULL if the time has run out.
typedef void reply_handler(void *user, const message *reply);

// Makes the queue, so call this before the message that names it is sent. `label` is a short word
// for the way in.
reply_queue *reply_queue_open(broker *b, const char *label, fault *f);
// It lasts as long as the queue.
bytes reply_queue_name(const reply_queue *q);
// Calls the handler once, never from inside this call, and then closes the queue.
void reply_queue_await(reply_queue *q, int64_t timeout_ms, reply_handler *handler, void *user);
// The handler is not called afterwards. Accepts NULL. Not for use from the handler.
void reply_queue_close(reply_queue *q);
