// What a call needs of the instance that it runs in. lua_api/instance.h makes and closes one.
#pragma once

#include "pool/call/script.h"
#include "pool/containment/heap.h"

#include <lua.h>

struct runner;

typedef struct instance {
    heap heap;
    lua_State *L;
    const script *script;
    struct runner *runner; // of the call in progress
    uint64_t call_number;  // handles from other calls are refused
    // The messages of a call to onMessages. Their handles take the numbers from `call_number` on.
    ARRAY(delivery *) batch;
    bool started;
    bool deployed; // its script has been a listener's running version
    bool spoiled;  // a call was cut off at an arbitrary point, so close it
    bool closing;  // lua_close has begun
    // Its call's thread has been left behind, and still uses the state: see stray.h.
    bool abandoned, released;
    struct stray_owner *owner;
    struct instance *next;
} instance;

static inline instance *instance_of(lua_State *L) {
    void *user;
    lua_getallocf(L, &user);
    return CONTAINER_OF(user, instance, heap);
}
