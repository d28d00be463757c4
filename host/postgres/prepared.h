// The statements that a connection has met, by their text.
#pragma once

#include "base/hash_table.h"
#include "postgres/pipeline.h"

#define PG_MOST_PARAMETERS 65535

typedef struct prepared {
    const char *sql; // as the server gets it
    char name[16];   // empty behind a pooler
    bool parsed;     // the server has it under that name, or is about to
    // For a listener's statement, what is known of it. It is freed with this, as one block.
    struct listener_statement *listeners;
    UT_hash_handle hh;
    char texts[];
} prepared;

// The host's statements and listeners' are kept apart.
prepared *prepared_find(pipeline *p, bytes text, bool listeners);
// Takes `listeners`, which may be NULL.
prepared *prepared_add(pipeline *p, bytes text, bytes sql, struct listener_statement *listeners);
// Queues a request for its parameters' types and its columns.
void prepared_describe(pipeline *p, prepared *statement, PGresult **description);
// Queues it.
void prepared_run(pipeline *p, prepared *statement, pg_values values, bool binary_results,
                  owed_answer answer);
// Forgets them all if there are too many, or with `or_stale` if they may be out of date. No
// transaction may be aborted.
void prepared_make_room(pipeline *p, bool or_stale);
void prepared_free_all(pipeline *p);
