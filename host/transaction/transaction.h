// A handler's transaction: SQL, sends and the end of one delivery, which commit together. It is all
// that the pool knows of the database; see database.h for the other side. One thread uses it at a
// time, and another may take over between calls.
#pragma once

#include "transaction/types.h"

void transaction_switch(transaction *t, data_source *source);
// Later transactions run on this data source, or with NULL on the host's own database.
static inline void transaction_bind(transaction *t, data_source *source) {
    if (t->source != source)
        transaction_switch(t, source);
}
// Later transactions count against this listener's share of the writer.
void transaction_charge_to(transaction *t, const char *listener);
// Call this, from any thread, once `returns` has become false.
void transaction_end_turn(const transaction *t);
// Takes the writer and opens the savepoint, unless that is done. If this fails the delivery is not
// to blame: settle it as OUTCOME_RETURNED.
bool transaction_write(transaction *t, fault *f);
// Runs a statement in the transaction, which must be writing, or on the connection of
// transaction_open_peek. If a callback jumps out, the statement stays in progress, and the
// transaction cannot be kept until it is ended.
bool transaction_run(transaction *t, statement *s);
// Begins a statement that reads committed data, without the writer. It may wait for a connection,
// and a failure is no fault of the statement's.
bool transaction_open_peek(transaction *t, bytes text, fault *f);
static inline bool transaction_in_statement(const transaction *t) {
    return t->in_statement;
}
// Ends the statement in progress, if there is one. Settling and rolling back do so too.
void transaction_end_statement(transaction *t);
// Records a key of ctx:once, while writing. `*first` is false if the identity already holds it.
bool transaction_claim_once(transaction *t, bytes identity, bytes key, int64_t keep_ms, bool *first,
                            fault *f);
// Call this right after each failed statement. After more than LOST_STATEMENT, run no more: settle
// the transaction or roll it back. `why` is filled in where there is more to say than the
// statement's error.
transaction_loss transaction_assess(transaction *t, statement_owner owner, fault *why);
// Takes the message, and holds it until the transaction ends. Fails past the batch limit.
bool transaction_send(transaction *t, message *m, fault *f);
// Ends the transaction and its delivery, and frees the writer; the commit follows with the group's.
// Only an acknowledgement keeps the work. Returns what became of the delivery, with the reason in
// `f` where that differs from the verdict: FAILED for a broken deferred foreign key, a lost
// transaction or work too large for the disk, RETURNED if earlier
// work that it follows was undone or the disk is full, and REJECTED for a failure on the last
// attempt.
outcome transaction_settle(transaction *t, const verdict *v, fault *f);
// For postgres/bundle.h: ends the call, and leaves its work to commit with its bundle's. Unless
// that comes to an acknowledgement, roll it back. The verdict's reason is in `f`.
verdict transaction_keep(transaction *t, fault *f);
// Commits the work so far and frees the writer, returning once it is on disk. The delivery stays in
// flight. On failure the work is undone: FAULT_INVALID for the transaction's own error, FAULT_FULL
// if it has no delivery and a destination is full, and any other code when it is not to blame.
bool transaction_commit(transaction *t, fault *f);
// Undoes the work so far and frees the writer. The delivery stays in flight.
void transaction_rollback(transaction *t);
// Waits until the delivery's message, and the work that it must follow, is on disk. Call this,
// without the writer, before any effect outside the database. On failure, return the delivery.
bool transaction_await_durable(transaction *t, fault *f);
// Whether work outside a bundle has failed only because it conflicted with another transaction. If
// so it is rolled back, and may be done again at once.
bool transaction_take_conflict(transaction *t);
void transaction_free(transaction *t);

// These two are for a transaction that is not writing.

// Whether any has yet to be applied; fails if an applied one has changed. It only reads.
bool transaction_migrations_pending(transaction *t, const migration_script *list, size_t count,
                                    bool *pending, fault *f);
// Applies and commits the pending ones, together or not at all. FAULT_INVALID blames a migration.
bool transaction_migrate(transaction *t, const migration_script *list, size_t count,
                         int64_t timeout_ms, fault *f);

// Commits all the work that has been kept, and waits for any commit in progress.
void transactions_flush(broker *b);
// Makes transactions give up waiting for other programs' locks, for shutdown.
void transactions_stop_waiting(broker *b);
