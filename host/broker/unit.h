// A unit of work: SQL on the writer, sends and the end of one delivery, which commit together.
// It is a savepoint in the group's transaction. One thread uses a unit at a time.
#pragma once

#include "base/memory.h"
#include "broker/broker.h"

// Zero-initialise, set `broker`, and reuse it for one delivery after another.
typedef struct {
    broker *broker;
    delivery *delivery; // NULL for work that answers to no message
    bool writing;       // it holds the writer
    // Private.
    ARRAY(message *) sends;
    size_t send_bytes;
    bool disk_failed;
} unit;

// Takes the writer and opens the savepoint, unless that is done. If this fails the delivery is not
// to blame: settle it as OUTCOME_RETURNED.
bool unit_write(unit *u, fault *f);
// Whether a statement has made SQLite roll back the whole group, or has found the disk full. Check
// right after each failed statement, and if so run no more: settle the unit or roll it back.
bool unit_lost(unit *u);
// Takes the message, and holds it until the unit ends. Fails past the batch limit.
bool unit_send(unit *u, message *m, fault *f);
// Ends the unit and its delivery, and frees the writer; the commit follows with the group's.
// Only an acknowledgement keeps the work. Returns what became of the delivery, with the reason in
// `f` where that differs from the verdict: FAILED for a broken deferred foreign key or lost
// transaction, SNOOZED for a full destination, RETURNED if earlier work that it follows was undone
// or the disk is full, and REJECTED for a failure on the last attempt.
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
