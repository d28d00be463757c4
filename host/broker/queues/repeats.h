// Asking dedup about ids. Its older generations are on disk, so an id is looked up there first.
#pragma once

#include "broker/parts.h"
#include "store/dedup.h"

// What stands for an id among the messages to this one's destination.
dedup_key repeats_key(broker *b, const message *m, bytes id);
// Makes the keys fit for dedup_seen, until the next commit is planned. If that takes a read, it
// lets go of the lock. A failed read stalls the broker.
bool repeats_look_up(broker *b, dedup_key *keys, size_t count, fault *f);
// Whether the id has been seen. With `remember`, it has from now on.
bool repeats_seen(broker *b, const dedup_key *key, bool remember);
