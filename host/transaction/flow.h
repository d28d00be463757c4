// Timers, steps and ctx:forget: the parts of a handler's transaction that are kept in the host's
// own tables, in whichever database it runs on.
#pragma once

#include "transaction/types.h"

#define FLOW_NAME_BYTES 1024 // of a timer's key or a step's name

// Takes the message, and holds the change until the transaction ends, as a send is held. With no
// message it cancels the key's timer. Fails past the batch limit.
bool flow_set_timer(transaction *t, bytes key, message *m, int64_t delay_ms, fault *f);
// Undoes transaction_claim_once, while writing.
bool flow_forget_once(transaction *t, bytes identity, bytes key, fault *f);

// These two are for a transaction that is not writing, once transaction_await_durable has passed.
// Neither is part of it, and a failure is no fault of the delivery's.

// Visits the results that have been stored for the delivery. `visit` must not jump out.
typedef void flow_step_visitor(bytes name, bytes result, void *user);
bool flow_read_steps(transaction *t, flow_step_visitor *visit, void *user, fault *f);
// Returns once the result is durable.
bool flow_store_step(transaction *t, bytes name, bytes result, fault *f);

// The rest is for transaction.c and the databases.

// Comes before the work is kept. It sees to the changes to timers, and to the claim of a timer
// whose message is being handled. The delivery is not to blame if that has been withdrawn.
bool flow_write(transaction *t, fault *f);
void flow_discard(transaction *t);
// Steps in the host's own store, whatever the data source.
bool flow_read_own_steps(transaction *t, flow_step_visitor *visit, void *user, fault *f);
bool flow_store_own_step(transaction *t, bytes name, bytes result, fault *f);

// A statement that has been begun on a connection of its own.
typedef struct row_cursor {
    // Gives the next row to the statement's callbacks. False at the end, or with its error set.
    bool (*step)(struct row_cursor *self, statement *s);
    // Whether others suffer while it stays open.
    bool (*in_the_way)(const struct row_cursor *self);
    void (*close)(struct row_cursor *self);
} row_cursor;

// A database's side of all this.
typedef struct flow_store {
    bool (*write_timers)(transaction *t, fault *f);
    bool (*forget_once)(transaction *t, bytes identity, bytes key, fault *f);
    bool (*read_steps)(transaction *t, flow_step_visitor *visit, void *user, fault *f);
    bool (*store_step)(transaction *t, bytes name, bytes result, fault *f);
    // Optional. Takes over the connection of open_peek. NULL with the statement's error set.
    row_cursor *(*open_cursor)(transaction *t, statement *s);
} flow_store;

const flow_store *flow_store_of(const transaction *t);
