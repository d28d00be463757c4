// Turns a listener's placeholders into PostgreSQL's, numbered as SQLite numbers them.
#pragma once

#include "base/buffer.h"
#include "base/memory.h"

#define PG_MOST_PARAMETERS 65535

typedef struct {
    buffer sql;
    ARRAY(bytes) names; // for each parameter, a part of the text, or absent if it has no name
} placeholders;

// `out` starts zeroed, and needs freeing. Fails for a number that is out of range.
bool placeholders_rewrite(bytes text, placeholders *out);
void placeholders_free(placeholders *out);
