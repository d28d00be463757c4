// Views walk a queue in delivery order, each passing over a message once. A message that becomes
// available behind the cursor is offered to the views again, by its place.
#pragma once

#include "broker/state.h"

// The queue's view for this selector, made if need be. Takes the compiled selector.
view *view_open(queue *q, const char *selector_text, selector *compiled, bool remote);
void view_close(view *v);

typedef enum {
    VIEW_FOUND,
    VIEW_EMPTY,
    VIEW_PAUSED, // it has used up its budget; there may be more
} view_result;

// Finds the next message that the view may take, and moves past it. `*found` stays resident until
// the next call. Each message passed over costs one of the budget.
view_result view_next(view *v, int *budget, run **found, unsigned *slot);

// These slots are, or may be, available: the views look at them, and their consumers are woken.
void view_offer(queue *q, int64_t key, uint64_t slots);
void view_wake(queue *q);
// A message of the group was taken, so no view need remember it.
void view_unpark(queue *q, int64_t group, int64_t place);
// The group may be free: each view looks at the first of its messages that it passed over.
void view_advance_group(queue *q, int64_t group);

// The retry at this place holds back its group and its strict consumer, until it is released.
void view_hold(queue *q, int64_t group, int64_t holder, int64_t place);
void view_release(queue *q, int64_t group, int64_t holder, int64_t place);
bool view_held(queue *q, int64_t name);
