// Cursors go through a queue in delivery order, each passing over a message once. A message that
// becomes available behind them is offered to them again, by its place.
#pragma once

#include "broker/delivery/outlet.h"

// The queue's cursor for this selector, made if need be. Takes the compiled selector. One that is
// to have a siding must be `own`, and so new.
cursor *cursor_open(queue *q, const char *selector_text, selector *compiled, bool remote, bool own);
void cursor_close(cursor *k);

typedef enum {
    CURSOR_FOUND,
    CURSOR_EMPTY,
    CURSOR_AGAIN, // it has passed over a message, or let go of the lock to read
} cursor_result;

// Takes one step towards the next message that the cursor may take, and past it if that is found.
// `*found` stays resident until the next call. A step uses up some of the budget. With `fair`, a
// retry that would follow a retry lets a new message go first. A group that is in flight with
// `train`, unless that is 0, is not held up by that.
cursor_result cursor_step(cursor *k, bool fair, uint64_t train, int *budget, claim **found,
                          unsigned *slot);

// Puts the message that was just found into the siding. The rest of its group waits behind it.
void cursor_set_aside(cursor *k, int64_t key, const claim *c, unsigned slot);
// cursor_step, towards the first message in the key's line, which must not be empty.
cursor_result cursor_step_aside(cursor *k, int64_t key, uint64_t train, int *budget, claim **found,
                                unsigned *slot);
// The lowest key of a claim that cursor_step may yet find something in, or INT64_MAX.
int64_t cursor_first_unseen(const cursor *k);

// These slots are, or may be, available: the cursors look at them, and their consumers are woken.
void cursor_offer(queue *q, int64_t key, uint64_t slots);
// Retries that have let new messages go first take their places in order again. Otherwise one could
// overtake a message of its group that has been undone.
void cursor_end_deferrals(queue *q);
void cursor_wake(queue *q);
void cursor_wake_consumer(consumer *c);
// Clears `loading`, and wakes the consumers that have found it set.
void cursor_end_loading(cursor *k);
// The message was taken, so no cursor need remember it.
void cursor_forget_message(queue *q, const message *m, int64_t group, int64_t place);
// The group may be free: each cursor looks at the first of its messages that it has parked.
void cursor_advance_group(queue *q, int64_t group);

// The retry at this place holds back its group and its strict consumer, until it is released.
void cursor_hold(queue *q, int64_t group, int64_t holder, int64_t place);
void cursor_release(queue *q, int64_t group, int64_t holder, int64_t place);
bool cursor_held(queue *q, int64_t name);
// Frees the outlet of a queue that has no cursor and nothing in flight, and what its retries hold.
void cursor_forget_queue(queue *q);
