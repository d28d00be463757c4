// What transaction.h and database.h share.
#pragma once

#include "base/memory.h"
#include "broker/broker.h"
#include "transaction/statement.h"

#define KEEP_FOR_EVER 0
#define CUT_SHORT_REASON "an error in a finalizer cut a statement short"

typedef struct database database;
typedef struct data_source data_source;

typedef struct {
    bytes name, text;
} migration_script;

// A call of ctx:schedule or ctx:cancel. It owns what it points to.
typedef struct {
    bytes key;
    message *message; // NULL to cancel
    int64_t due_ms;   // on the steady clock
} timer_change;

typedef enum { LISTENERS_STATEMENT, HOSTS_STATEMENT } statement_owner;

// What a failed statement took with it.
typedef enum {
    LOST_STATEMENT,
    LOST_TRANSACTION, // the whole group's, by this transaction's own doing
    LOST_DATABASE,    // the same, but any other work would have failed too
} transaction_loss;

// Zero-initialise, set `broker`, and reuse it for one delivery after another.
typedef struct transaction {
    broker *broker;
    data_source *source; // on PostgreSQL; NULL for the host's own. Set it with transaction_bind
    delivery *delivery;  // NULL for work that answers to no message
    bool writing;        // it holds the writer, or has begun on PostgreSQL
    // Optional. While this is true, the thread comes back with more work within microseconds.
    const atomic_bool *returns;
    // Optional. Told when a commit begins and ends a wait for other transactions.
    void (*queues)(struct transaction *self, bool waiting);
    bool acted_outside;           // the call has had effects that running it again would repeat
    statement_error commit_error; // after a commit that PostgreSQL has refused
    // Private.
    struct writer_account *account;
    ARRAY(message *) sends;
    size_t send_bytes;
    ARRAY(timer_change) timers;
    size_t timer_bytes;
    struct database_session *session;
    bool in_statement;
    fault ruin; // why a failed statement has spoilt the group's transaction, if one has
} transaction;
