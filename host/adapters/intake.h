// Stores the arrivals of a system that keeps no copy of them, in order. Each stays in memory until
// a commit has it on disk, so a failed commit only delays it. Calls come on the link's thread.
#pragma once

#include "adapters/link.h"

typedef struct intake intake;

intake *intake_open(adapter_link *l);
// Waits for the last commit, and for a moment if the store is failing. The rest is counted as lost.
void intake_close(intake *it);
// Takes the message. With too much waiting already, it is counted as lost.
void intake_add(intake *it, message *m);
// Offers the store what waits, unless a commit is awaited. Its end wakes the link.
void intake_flush(intake *it);
// Whether a sender that can be held back should be.
bool intake_full(const intake *it);
