// An instance: one Lua state that has run a script. One runner at a time uses it.
#pragma once

#include "base/buffer.h"
#include "pool/heap.h"
#include "pool/script.h"

#include <lua.h>

struct runner;

typedef struct instance {
    heap heap;
    lua_State *L;
    const script *script;
    struct runner *runner; // of the call in progress
    uint64_t call_number;  // handles from other calls are refused
    bool started;
    bool deployed; // its script has been a listener's running version
    bool spoiled;  // a call was cut off at an arbitrary point, so close it
    struct instance *next;
} instance;

static inline instance *instance_of(lua_State *L) {
    void *user;
    lua_getallocf(L, &user);
    return CONTAINER_OF(user, instance, heap);
}

// Runs the script's top level. `description` is optional, and gets what it returned: see plain.h.
instance *instance_load(struct runner *r, const script *s, buffer *description, fault *f);
// Applies the deployment's settings, runs onStart, and commits its work.
bool instance_start(struct runner *r, instance *in, fault *f);
// Calls onMessage. The caller settles the runner's unit with the verdict.
const verdict *instance_handle(struct runner *r, instance *in, delivery *d, bool on_trial);
// Runs onStop if the instance has started and is not spoiled. Accepts NULL.
void instance_close(struct runner *r, instance *in);
