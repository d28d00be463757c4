// Tells the outbox when to look, at next to no cost while the database is idle.
#pragma once

#include "base/fault.h"

typedef struct outbox_watch outbox_watch;

outbox_watch *outbox_watch_open(const char *wal_path, fault *f);
void outbox_watch_close(outbox_watch *w);
// Returns when a commit may have become visible, and within `longest_ms` in any case.
void outbox_watch_wait(outbox_watch *w, int longest_ms);
// Waits for the whole time, whatever is written.
void outbox_watch_pause(outbox_watch *w, int duration_ms);
// Any thread may call this. From then on, no wait blocks.
void outbox_watch_cancel(outbox_watch *w);
