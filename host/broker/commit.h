// The group commit. Call these with the writer and without the lock.
#pragma once

#include "broker/state.h"

// Commits the open transaction together with everything that is pending. If that fails it is all
// undone: producers are refused, and settled messages are delivered again.
bool commit_now(broker *b, fault *f);
// Confirms work that has been committed, or whose producer has given up the wait for the disk. This
// one needs the lock.
void commit_confirm(confirm *c);
// Takes the writer first, and frees it afterwards. It commits even if nothing seems to be pending.
void commit_upkeep(broker *b);
