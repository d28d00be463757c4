// Reads what the database holds for listeners, so that a change of name loses none of it.
#pragma once

#include "store/query.h"

// Calls `row` with a kind, a name, a text and a number:
//   value  the key of a listener's stored value, and the value
//   once   an identity that has once keys
//   queue  a queue, its topic if it is a subscription, and its depth
//   hold   a queue, and in decimal a strict consumer that waits for a retry there
// A database that no host has used has no rows.
bool listener_state_read(sqlite3 *db, bool (*row)(sqlite3_stmt *, void *user), void *user,
                         fault *f);
// The same for a file that no store has open here. One that does not exist has no rows.
bool listener_state_read_file(const char *path, bool (*row)(sqlite3_stmt *, void *user), void *user,
                              fault *f);
