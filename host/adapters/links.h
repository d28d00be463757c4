// Starts, stops and lists the links. Each has a thread of its own, which opens sessions of its
// driver until the link is stopped.
#pragma once

#include "adapters/link.h"

adapter_link *links_start(broker *b, const link_options *options, bool paused, fault *f);
// Begins to stop it, without waiting.
void links_quiesce(adapter_link *l);
// Waits for running handlers' messages to be acknowledged, and frees the link.
void links_stop(adapter_link *l);
// Any thread may call these two.
void links_pause(const char *listener, bool paused);
// `visit` runs under a lock. `trouble` is NULL unless the link is disconnected.
void links_each(void (*visit)(void *user, const adapter_link *l, link_state, const char *trouble),
                void *user);
