// Cuts a thread off from the host while it is stuck in a listener's code, so that another can carry
// on its work. The thread does this to itself, in a signal handler, and only where it is in none of
// the host's functions. From then on it gets a second of processor time to return in.
#pragma once

#include <lua.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>

// Zero it for each call.
typedef struct fence {
    void (*cut_off)(struct fence *self); // runs in the signal handler
    pthread_t thread;
    atomic_bool wanted;
    atomic_bool closed; // the thread's last use of this structure is to set this
} fence;

// Call this first in each thread that uses a fence.
void fence_begin_thread(void);
// These two go around a call into a listener's code. The second returns whether the thread has
// been cut off, in which case it must end, after fence_end_thread.
void fence_enter(fence *f);
bool fence_leave(void);
void fence_end_thread(void);

// Calls a function of the host's on behalf of the listener's code. It can raise, and does so in a
// thread that has been cut off.
int fence_call_host(lua_State *L, lua_CFunction function);
// The same for host code that cannot raise. Unless the first returns false, call the second.
bool fence_enter_host(void);
void fence_leave_host(void);

// From any thread: makes a blocking system call fail with EINTR, and closes the fence if that is
// wanted and possible.
void fence_signal(const fence *f);
