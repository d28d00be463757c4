// A group is the messages that one worker runs, one after another, in one transaction on
// PostgreSQL. Their identities and sends commit with it, and then they are acknowledged.
//
//   group_take;  while (group_next) { the call;  group_settle; }  group_failure;  group_end
//
// The first message that fails ends the group. Those before it run again if its rollback took their
// work, and those after it go back to the queue. So do all of them after a conflict or a lost
// connection, at no cost in attempts.
#pragma once

#include "broker/delivery/consumer.h"
#include "transaction/types.h"

typedef struct {
    uint64_t acknowledged, repeats, commits, conflicts;
    fault trouble; // why the server could not be used; FAULT_NONE if it could
} group_report;

// Takes as many messages as suit the listener, waiting for none. Returns false if there is none.
// `*filled` says that there may be more.
bool group_take(transaction *t, consumer *c, bool *filled);
// The next delivery to call the handler with, or NULL once the group has committed or given up.
delivery *group_next(transaction *t);
// Ends that call, in place of transaction_settle.
void group_settle(transaction *t, const verdict *v);
// The call is about to wait for the outside world. This commits the earlier ones, and lets other
// workers have the later ones. transaction_await_durable then says whether the call may go on.
void group_before_blocking(transaction *t);
// The delivery that has ended the group, if one has. Settle it with transaction_settle.
delivery *group_failure(transaction *t, const verdict **v);
group_report group_end(transaction *t);

// For postgres_database.c.

bool group_await_earlier(transaction *t, fault *f);
void group_free(transaction *t);
