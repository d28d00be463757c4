// Copying the WAL into the database. Small commits rewrite the same few pages, so the committing
// thread does it cheaply. Under large ones a thread of its own does most of the copying, and the
// committing thread only the last part, after which the WAL starts again.
//
// Readers can prevent that. Once the WAL has outgrown WAL_LIMIT_BYTES it is emptied by stronger
// means: the host's slow reads are held at the gate, and commits pause briefly for other readers,
// as long as those are seen to come and go.
//
// While Litestream runs, it does the copying. The WAL starts again when the host is quiet for one
// of its rounds, and commits pause for one once the WAL is four times past the limit.
#pragma once

#include "base/fault.h"
#include "store/read_gate.h"
#include "store/wal_pin.h"

#include <sqlite3.h>

#define WAL_LIMIT_BYTES 33554432
// From this length on, SQLite by default checkpoints after every commit.
#define SMALL_WAL_FRAMES 1000

typedef struct checkpointer checkpointer;

// Takes over the writer's automatic checkpoints, during which its busy handler must not wait.
// `second` is another connection for the thread, and is closed on failure too.
checkpointer *checkpoint_attach(sqlite3 *writer, sqlite3 *second, read_gate *gate, wal_pin *pin,
                                fault *f);
void checkpoint_detach(checkpointer *c);

// Takes the next step towards an empty WAL, as commits do by themselves. Needs the writer, and no
// open transaction. Returns whether another step should follow soon.
bool checkpoint_empty_wal(checkpointer *c);
// For how long that has been under way, or 0. Any thread may ask.
int64_t checkpoint_emptying_ns(const checkpointer *c);
// SQLite's words for why the latest checkpoint failed, or NULL. Any thread may ask.
const char *checkpoint_failure(const checkpointer *c);

// Stops the thread for good. Nothing may be committed during this or after it.
void checkpoint_stop(checkpointer *c);
// For after checkpoint_stop. Returns whether the database file now holds every commit.
bool checkpoint_everything(checkpointer *c);
