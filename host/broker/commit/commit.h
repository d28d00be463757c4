// The group commit.
#pragma once

#include "broker/parts.h"

// Commits the open transaction together with everything that is pending. If that fails it is all
// undone: producers are refused, and settled messages are delivered again. Call it with the writer
// and without the lock.
bool commit_now(broker *b, fault *f);
// Takes the writer first, and frees it afterwards. It commits even if nothing seems to be pending.
void commit_upkeep(broker *b);
// Commits whatever is pending, and returns holding the writer with no transaction open.
void commit_and_keep_writer(broker *b);
// Returns holding the writer, once all that was pending at the call is committed or undone. Threads
// that wait together share one commit, and later work may still be pending.
void commit_catch_up(broker *b);
// The same, but it frees the writer, and takes it only if something is pending.
void commit_pending(broker *b);

// These two need the lock.

// Confirms work that has been committed, or whose producer has given up the wait for the disk.
void commit_confirm(confirm *c);
// Whether a commit would have something to do though nothing is pending: timers, or tidying.
bool commit_has_upkeep(const broker *b, int64_t now_ms);
