// The relay's part that fires the server's keyed timers, and counts and prunes timers and steps.
#pragma once

#include "adapters/link.h"
#include "postgres/server.h"

typedef struct timekeeper timekeeper;

timekeeper *timekeeper_open(adapter_link *l, pg_server *s);
void timekeeper_close(timekeeper *k);
// Does what is due, and shortens the timeout to when more will be. The link is woken if that
// changes.
bool timekeeper_tend(timekeeper *k, int *timeout_ms, fault *f);
