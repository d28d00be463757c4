// What a database provides so that handlers' transactions can run on it. transaction.c keeps the
// order of things, the sends and the delivery; a method that shares its name with a function of
// transaction.h has that function's contract.
#pragma once

#include "transaction/types.h"

struct database {
    // Opens the transaction and sets `writing`. On failure the delivery is not to blame.
    bool (*begin)(transaction *t, fault *f);
    // On the connection of open_peek if that has been called, and otherwise in the transaction.
    bool (*run)(transaction *t, statement *s);
    bool (*open_peek)(transaction *t, bytes text, fault *f);
    void (*end_statement)(transaction *t);
    bool (*claim_once)(transaction *t, bytes identity, bytes key, int64_t keep_ms, bool *first,
                       fault *f);
    // Sets `ruin` if the transaction can no longer be kept for a reason that it knows.
    transaction_loss (*assess)(transaction *t, statement_owner owner, fault *why);
    // Whether the SQL so far, if any, and the sends can be committed.
    bool (*check)(transaction *t, fault *f);

    // These need `writing`. After `keep` the SQL commits with the broker's next commit, which
    // `commit` makes at once. Each transaction ends with `leave`. On PostgreSQL `keep` takes the
    // sends too, and does without `writing`.
    bool (*keep)(transaction *t, fault *f);
    bool (*commit)(transaction *t, bool has_sends, fault *f);
    void (*undo)(transaction *t);
    void (*leave)(transaction *t);

    // Only on PostgreSQL.
    bool (*await_durable)(transaction *t, fault *f);
    bool (*take_conflict)(transaction *t);

    // Only on the host's own file.
    bool (*migrations_pending)(transaction *t, const migration_script *list, size_t count,
                               bool *pending, fault *f);
    bool (*migrate)(transaction *t, const migration_script *list, size_t count, int64_t timeout_ms,
                    fault *f);
    // Frees `session`.
    void (*close)(transaction *t);

    const struct flow_store *flow; // see flow.h
};

// The host's own file, where the queues are too.
extern const database sqlite_database;
// A data source.
extern const database postgres_database;
