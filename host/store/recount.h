// Makes the queues' tables agree with each other again, after some of their rows were lost.
#pragma once

#include "store/store.h"

// A message that no sound claim holds becomes a dead letter in DAMAGED_QUEUE, and its queue counts
// it as damaged. `*changed` is set if there was anything to mend. The caller holds the writer, with
// no transaction open.
bool recount_queues(store *s, bool *changed, fault *f);
