// The statements that a connection has met, by their text.
#pragma once

#include "base/hash_table.h"
#include "postgres/pipeline.h"

typedef struct prepared {
    const char *sql; // as the server gets it
    char name[16];   // empty behind a pooler
    bool parsed;     // the server has it under that name, or is about to
    // The rest is for listeners' statements.
    struct listener_statement *listeners;
    void (*free_listeners)(struct listener_statement *self);
    Oid *types; // of its parameters, once they are fixed
    int type_count;
    uint64_t fixed_in; // which transaction
    UT_hash_handle hh;
    char texts[];
} prepared;

// The host's statements and listeners' are kept apart.
prepared *prepared_find(pipeline *p, bytes text, bool listeners);
// Files a listener's statement, for the caller to fill in `listeners` and `free_listeners`.
prepared *prepared_add(pipeline *p, bytes text, bytes sql);
// From now on it is parsed with the parameters' types that the description gives.
void prepared_fix_types(pipeline *p, prepared *statement, const PGresult *description);
// Queues one of the host's statements.
void prepared_queue(pipeline *p, const char *sql, pg_values values, owed_answer answer);
// Queues a request for its parameters' types and its columns.
void prepared_describe(pipeline *p, prepared *statement, PGresult **description);
// Queues it.
void prepared_run(pipeline *p, prepared *statement, pg_values values, bool binary_results,
                  owed_answer answer);
// Forgets them all if there are too many, or with `or_stale` if they may be out of date. No
// transaction may be aborted.
void prepared_make_room(pipeline *p, bool or_stale);
void prepared_free_all(pipeline *p);
