// A stray is the thread of an abandoned call. It keeps only its instance, which it frees if it ever
// returns, and may outlive its listener and the pool.
#pragma once

#include "pool/call/instance_state.h"

// Whom strays count against.
typedef struct stray_owner {
    // Told of each that comes (1) or goes (-1). It may take the pool's lock.
    void (*count)(struct stray_owner *self, int change);
} stray_owner;

// Gives an abandoned instance to its thread. `owner` is optional.
void stray_release(instance *in, stray_owner *owner);
// For that thread, once the call has returned: waits to be given the instance, frees it, and ends.
_Noreturn void stray_end(instance *in);
// The owner's strays so far no longer count against it.
void stray_disown(stray_owner *owner);
