// A unit of work: SQL on the writer, sends and the end of one delivery, which commit together.
// It is a savepoint in the group's transaction. One thread uses a unit at a time.
#pragma once

#include "base/memory.h"
#include "broker/broker.h"
#include "broker/footprint.h"

typedef enum { LISTENERS_STATEMENT, HOSTS_STATEMENT } statement_owner;

// What a failed statement took with it.
typedef enum {
    LOST_STATEMENT,
    LOST_TRANSACTION, // the whole group's, by this unit's own doing
    LOST_DATABASE,    // the same, but any other work would have failed too
} unit_loss;

// Zero-initialise, set `broker`, and reuse it for one delivery after another.
typedef struct {
    broker *broker;
    delivery *delivery; // NULL for work that answers to no message
    bool writing;       // it holds the writer
    // Private.
    ARRAY(message *) sends;
    size_t send_bytes;
    footprint footprint; // while it holds the writer
    fault ruin;          // why a failed statement has spoilt the group's transaction, if one has
} unit;

// Takes the writer and opens the savepoint, unless that is done. If this fails the delivery is not
// to blame: settle it as OUTCOME_RETURNED.
bool unit_write(unit *u, fault *f);
// Call this right after each failed statement. After more than LOST_STATEMENT, run no more: settle
// the unit or roll it back. `why` is filled in where there is more to say than SQLite's error.
unit_loss unit_assess(unit *u, statement_owner owner, fault *why);
// Takes the message, and holds it until the unit ends. Fails past the batch limit.
bool unit_send(unit *u, message *m, fault *f);
// Ends the unit and its delivery, and frees the writer; the commit follows with the group's.
// Only an acknowledgement keeps the work. Returns what became of the delivery, with the reason in
// `f` where that differs from the verdict: FAILED for a broken deferred foreign key, a lost
// transaction or work too large for the disk, SNOOZED for a full destination, RETURNED if earlier
// work that it follows was undone or the disk is full, and REJECTED for a failure on the last
// attempt.
outcome unit_settle(unit *u, const verdict *v, fault *f);
// Commits the work so far and frees the writer, returning once it is on disk. The delivery stays in
// flight. On failure the work is undone: FAULT_INVALID for the unit's own error, FAULT_FULL for a
// full destination, and any other code when it is not to blame.
bool unit_commit(unit *u, fault *f);
// Undoes the work so far and frees the writer. The delivery stays in flight.
void unit_rollback(unit *u);
// Waits until the delivery's message, and the work that it must follow, is on disk. Call this,
// without the writer, before any effect outside the database. On failure, return the delivery.
bool unit_await_durable(unit *u, fault *f);
void unit_free(unit *u);
