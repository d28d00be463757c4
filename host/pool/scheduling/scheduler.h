// Decides which thread serves which listener.
//
// Handing the writer from thread to thread costs more than a typical handler does. So one worker,
// the quick worker, serves every quick listener in turn and commits their work itself. A
// listener whose calls are slow or block gets other workers, up to its maxSession. Threads are made
// when there is work and nobody to take it, and end after a while without any.
#pragma once

#include "pool/scheduling/state.h"

// consumer_options.ready, whose user data is the listener.
void scheduler_ready(void *user);

// The rest need the pool's lock.

// Call this after changing anything that decides whether the listener can run.
void scheduler_review(listener *l);
// Ends every worker. No listener may be running.
void scheduler_stop(pool *p);
