// Copying the WAL into the database. Small commits rewrite the same few pages, so the committing
// thread does it cheaply. Under large ones a thread of its own does most of the copying, and the
// committing thread only the last part, after which the WAL starts again.
#pragma once

#include <sqlite3.h>

typedef struct checkpointer checkpointer;

// Takes over the connection's automatic checkpoints.
checkpointer *checkpoint_attach(sqlite3 *writer);
void checkpoint_detach(checkpointer *c);
