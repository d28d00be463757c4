// A bundle is the messages that one worker runs, one after another, in one transaction on
// PostgreSQL. Their identities and sends commit with it, and then they are acknowledged.
//
//   bundle_take;  while (bundle_next) { the call;  bundle_settle; }  bundle_failure;  bundle_end
//
// The first message that fails ends the bundle. Those before it run again if its rollback took
// their work, and those after it go back to the queue. So do all of them after a conflict or a lost
// connection, at no cost in attempts.
#pragma once

#include "broker/delivery/consumer.h"
#include "transaction/types.h"

typedef struct {
    uint64_t acknowledged, repeats, commits, conflicts;
    fault trouble; // why the server could not be used; FAULT_NONE if it could
} bundle_report;

// Takes as many messages as suit the listener, waiting for none. Returns false if there is none.
// `*filled` says that there may be more.
bool bundle_take(transaction *t, consumer *c, bool *filled);
// The next delivery to call the handler with, or NULL once the bundle has committed or given up.
delivery *bundle_next(transaction *t);
// Ends that call, in place of transaction_settle.
void bundle_settle(transaction *t, const verdict *v);
// The call is about to wait for the outside world. This commits the earlier ones, and lets other
// workers have the later ones. transaction_await_durable then says whether the call may go on.
void bundle_before_blocking(transaction *t);
// The delivery that has ended the bundle, if one has. Settle it with transaction_settle.
delivery *bundle_failure(transaction *t, const verdict **v);
bundle_report bundle_end(transaction *t);

// For postgres_database.c.

// Comes before a call opens its transaction, and may give it one that is open: see handover.h.
void bundle_join_others(transaction *t);
bool bundle_await_earlier(transaction *t, fault *f);
void bundle_free(transaction *t);
