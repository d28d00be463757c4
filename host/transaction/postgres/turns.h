// Transactions run side by side until they conflict. For a while after that they take turns, over
// all hosts, so that hot rows make progress. The turns are advisory locks: one for the listener and
// one for the whole database, which those who need no turn share.
#pragma once

#include "postgres/connection.h"

typedef struct turns turns;

typedef enum { TURN_NONE, TURN_IN_LISTENER, TURN_IN_DATABASE, TURN_KINDS } turn;

turns *turns_open(int64_t listener);
void turns_close(turns *all);

// The turn that the next transaction needs, which is `least` or more. It waits while others of this
// host are in line, so that the line does not use up the connections. End it with turns_leave.
turn turns_enter(turns *all, turn least);
void turns_leave(turns *all, turn taken);
// Queues the opening of a transaction. If that fails, close the connection: it may hold a lock.
void turns_begin(const turns *all, turn taken, pg_connection *c, pg_isolation isolation);

void turns_note_conflict(turns *all, turn taken);
void turns_note_commit(turns *all);
