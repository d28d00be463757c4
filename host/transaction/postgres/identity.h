// Which messages have taken effect. Those from an outside broker are in the inbox, and those from
// the host's own store in the ledger. One from a queue on the same server has lost its row.
#pragma once

#include "transaction/postgres/outer.h"

// A delivery, with the rest of its batch.
typedef struct {
    delivery *delivery;
    unsigned messages, repeats; // how many there are, and how many have taken effect before
} member;

// Counts each member's messages and repeats. Call it with no transaction open.
bool identity_look(data_source *source, member *members, size_t count, pg_error *e);
// Looks again for a member that was no repeat, and says whether another host has finished it since.
bool identity_overtaken(data_source *source, member *m);
// Whether they must be recorded even though their calls did nothing on the server.
bool identity_is_shared(const member *members, size_t count);
// Queues the record of those that are no repeats. Returns whether that is an entry in the ledger.
bool identity_record(transaction *t, member *members, size_t count);
// Whether the error says that another transaction has recorded one first.
bool identity_taken(const pg_error *e);
