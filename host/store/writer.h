// Decides who holds the database's one writer next.
//
// The host's own work, which is mostly commits, goes first. Handlers share what is left by time:
// each listener has an account, however many sessions it runs, and the account that has had least
// is served next. Only time that somebody else waits through is counted, so no clock is read while
// nobody contends.
#pragma once

#include "base/histogram.h"
#include "store/long_holds.h"

#include <stdbool.h>

typedef struct writer writer;
typedef struct writer_account writer_account;

writer *writer_open(void);
void writer_close(writer *w);
// The account of this name, which lasts as long as the writer.
writer_account *writer_account_of(writer *w, const char *name);
long_holds *writer_long_holds(writer_account *account);

// For the host. It waits for the hold in progress and, just after other work of the host's, for
// handlers to have had as long as that took.
void writer_take_first(writer *w);
// For a handler. Work with no account shares one.
void writer_take_share(writer *w, writer_account *account);
// Takes it only if it is free. It never waits, so any lock but a leaf may be held.
bool writer_try(writer *w);
void writer_release(writer *w);
// Releases a share, by a thread that expects to be back within microseconds. Its turn goes on, at
// its account's expense, until it has had its share, stays away, or writer_end_turn is called.
void writer_release_briefly(writer *w);
// Any thread may call the rest.
bool writer_has_waiters(writer *w, const writer_account *account);
void writer_end_turn(writer *w);
bool writer_contended(const writer *w);
histogram writer_waits(writer *w);
