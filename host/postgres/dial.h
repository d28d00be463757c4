// Opens a connection, and sets it up so that values mean the same on every server.
#pragma once

#include "postgres/pipeline.h"

// A copy in one block.
pg_settings *pg_settings_copy(const pg_settings *settings);
bool pg_settings_equal(const pg_settings *a, const pg_settings *b);

// Takes the settings. The failure is PG_LOST.
pipeline *pg_dial(pg_server *s, const char *name, pg_settings *settings, const atomic_bool *stop,
                  pg_error *e);
// Closes and frees it, without waiting.
void pg_hang_up(pipeline *p);
