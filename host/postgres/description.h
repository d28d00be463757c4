// What a listener's statement takes and gives, learnt from the server once for each connection.
#pragma once

#include "postgres/conversion.h"
#include "postgres/prepared.h"

typedef struct listener_statement {
    bool described, lingers;
    int parameter_count, column_count;
    pg_column_type *parameters, *columns; // once it is described
    char **names;                         // of the parameters; NULL for one that has none
} listener_statement;

// Finds the statement, or judges and rewrites it. This needs no answer from the server.
prepared *description_find(pipeline *p, bytes text, pg_error *e);
// Waits for all that is queued, unless the statement is described already.
bool description_fetch(pipeline *p, prepared *statement, pg_error *e);
