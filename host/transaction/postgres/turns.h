// Transactions run side by side until they conflict. For a while after that they take turns, over
// all hosts, so that hot rows make progress. The turns are advisory locks: one for the listener and
// one for the whole database, which those who need no turn share. Other programs take no turns, so
// a listener that they starve locks their table for one transaction.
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
// Queues the opening of a transaction. If that fails, close the connection: it may hold a lock. It
// waits only briefly for whatever would hold up others, and then calls for turns_narrow.
void turns_begin(turns *all, turn taken, pg_connection *c, pg_isolation isolation);
// Gives up what is wider than the listener, and returns the turn to try instead.
turn turns_narrow(turns *all, turn taken);

// `costly` says that the work had effects outside, which will now be repeated.
void turns_note_conflict(turns *all, turn taken, bool costly);
void turns_note_commit(turns *all);
// Whether turns have not helped, so that turns_note_tables is wanted at the next conflict.
bool turns_starved(turns *all);
// Has the next turn lock what this statement of the listener's writes. No transaction may be open.
void turns_note_tables(turns *all, pg_connection *c, bytes statement);
