// The one libevent thread, which every port shares. libevent's own locking is off, so only that
// thread may touch the event base: other threads go through loop_post and loop_call.
#pragma once

#include "base/fault.h"

#include <event2/event.h>

// The first holder starts the thread, with every signal blocked, and the last joins it.
bool loop_hold(fault *f);
void loop_release(void);
struct event_base *loop_base(void);
// Adds the event with this timeout. Call it on the loop's thread.
void loop_arm(struct event *timer, int64_t delay_ms);

// Embed this, zeroed but for `run`.
typedef struct loop_task {
    void (*run)(struct loop_task *self);
    struct loop_task *prev, *next; // the loop's
} loop_task;

// Runs the task soon on the loop's thread: once, however often it is posted before it starts.
// Any thread may post, a broker callback too. It makes a system call only if nothing else is
// posted.
void loop_post(loop_task *task);
// Withdraws the task if it is posted. Call it on the loop's thread, before freeing the task.
void loop_cancel(loop_task *task);
// Runs the function on the loop's thread and waits for it. Not for use on that thread.
void loop_call(void (*function)(void *), void *argument);
