// Calls that have blocked each end on a worker of their own, and would each pay for a commit. Those
// that may safely run again pass one open transaction from worker to worker instead, and the last
// commits it. One worker at a time has the right to hold it. It goes only to those who were waiting
// before it began, since its snapshot must show all that a call knows to have happened.
#pragma once

#include <stdbool.h>
#include <stddef.h>

typedef struct handover handover;

handover *handover_open(void);
void handover_close(handover *h);

// Waits for the right. Returns what its last holder has passed on with it, or NULL.
void *handover_take(handover *h);
// Whether such a worker is waiting, and passing is not suspended. If so, call handover_give.
bool handover_is_wanted(handover *h);
// Gives up the right. `work` is NULL unless handover_is_wanted has said yes.
void handover_give(handover *h, void *work);
// Nothing is passed on by this many holders, so that each failure has one culprit.
void handover_suspend(handover *h, size_t holders);
