// The outer transaction is the one on the server, which call after call adds to. Their statements
// have no savepoints between them, so a failure that is not caught loses the work of all.
#pragma once

#include "postgres/timers.h"
#include "transaction/postgres/parts.h"

// A call's statements are tagged with its position in the bundle, from 1. These are the other tags.
#define TAG_COMMIT 0       // also of the sends, and of calls outside a bundle
#define TAG_OWN UINT64_MAX // the host's own records

#define LOCK_NOT_AVAILABLE "55P03"
#define QUERY_CANCELED "57014"

typedef struct database_session {
    pg_connection *connection; // while the transaction is open
    pg_connection *reader;     // of the peek in progress
    turn turn;
    bool starved;              // see turns_starved
    buffer starving_statement; // the one that has conflicted since
    int64_t entry;             // the transaction's number: see ledger.h
    int64_t began_ns;          // when it had been opened
    // The sends of the calls that have ended.
    ARRAY(message *) sends;
    pg_timer_work timers;
    size_t send_bytes; // of both
    pg_error loss;     // what has lost the open transaction

    // For the bundle to read and clear.
    bool undone;        // a transaction has been rolled back
    pg_error undone_by; // what had lost it; PG_FINE if nothing had
    uint64_t conflicts;
    // For the bundle to set.
    struct bundle *bundle;
    uint64_t tag; // of the call in progress
    bool several; // other calls share the transaction
    bool blocked; // the call has waited for the outside world
} outer;

outer *outer_of(transaction *t);
// A connection with our schema behind it, for work outside the transaction. End with pg_release.
pg_connection *outer_connect(const data_source *source, pg_error *e);
// Opens the transaction, unless that is done. It takes a turn unless the work is `repeatable`. A
// failure here or in outer_commit ends in outer_rollback.
bool outer_open(transaction *t, bool repeatable);
// Moves an open transaction, with its sends and timers, to where there is none.
void outer_move(outer *from, outer *to);
// Queues what lets the host's own statements follow the calls'.
void outer_take_back(transaction *t);
// Stores the sends and commits what is open. A commit whose outcome is unknown puts the ledger in
// doubt.
bool outer_commit(transaction *t);
// Ends any transaction and drops its sends.
void outer_rollback(transaction *t);
// Call this when a statement on `connection` has failed, before transaction_assess. Returns false.
bool outer_fail(transaction *t, const pg_error *e, fault *f);
// Whether the call in progress is to blame for the error.
bool outer_blames_call(const outer *s, const pg_error *e);
