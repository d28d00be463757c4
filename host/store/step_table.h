// The results of ctx:step. They are filed under the queue that holds their message, and follow it
// into a dead-letter queue and back. One thread uses a step_table at a time.
#pragma once

#include "base/fault.h"
#include "message/message.h"
#include "store/tally.h"

#include <sqlite3.h>

typedef struct step_table step_table;

typedef struct {
    int64_t queue;
    message_id message; // of a dead letter, its own
} step_owner;

// The texts are valid during the visit only.
typedef void step_visitor(bytes name, bytes result, void *user);

// `tally` is NULL on a connection that only reads.
step_table *step_table_open(sqlite3 *db, store_tally *tally);
// Accepts NULL.
void step_table_close(step_table *t);
// Visits those that the owner's queue has made, and not those that a dead letter has brought.
bool step_table_each(step_table *t, step_owner owner, step_visitor *visit, void *user, fault *f);

// The rest need the writer.

// Counts the rows, before any write, and visits each queue that has some.
bool step_table_load(step_table *t, void (*visit)(int64_t queue, void *user), void *user, fault *f);
// A `lent` message may be finished by another host, so its steps are kept for a limited time.
bool step_table_put(step_table *t, step_owner owner, bytes name, bytes result, bool lent, fault *f);
// The message has become a dead letter, or has come back from being one.
bool step_table_move(step_table *t, step_owner from, step_owner to, bool buried, fault *f);
bool step_table_delete(step_table *t, step_owner owner, fault *f);
bool step_table_delete_queue(step_table *t, int64_t queue, fault *f);
