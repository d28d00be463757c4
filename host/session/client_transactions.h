// One client's open transactions, by name. Each keeps its sends and acknowledgements in memory
// until it commits, and together they may hold limits.batch_bytes.
#pragma once

#include "session/dispatch.h"

typedef struct client_transactions client_transactions;

// Both must outlive it.
client_transactions *client_transactions_open(client *c, receipts *r);
// Abort them all first.
void client_transactions_close(client_transactions *all);
bool client_transactions_begin(client_transactions *all, bytes name, fault *f);
// Takes the message, whatever the result.
bool client_transactions_send(client_transactions *all, bytes name, message *m, fault *f);
bool client_transactions_acknowledge(client_transactions *all, bytes name, held_delivery *h,
                                     outcome result, fault *f);
bool client_transactions_has_sends(const client_transactions *all, bytes name);
// The intake must be empty. If this fails, the transaction stays open and `reply` is dropped.
bool client_transactions_commit(client_transactions *all, bytes name, bytes reply, fault *f);
// Its acknowledgements are undone, and its messages dropped.
bool client_transactions_abort(client_transactions *all, bytes name, fault *f);
void client_transactions_abort_all(client_transactions *all);
