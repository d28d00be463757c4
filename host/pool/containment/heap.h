// The allocator of one Lua state: it counts, enforces the limit, and recycles small blocks. The
// memory comes from LuaJIT's own allocator, which finds addresses that fit in its 47 bits.
#pragma once

#include <lua.h>
#include <stdbool.h>
#include <stddef.h>

#define HEAP_CLASSES 33

typedef enum {
    HEAP_CROWDED,   // it may hold much garbage: time for a full collection
    HEAP_EXHAUSTED, // an allocation was refused at the limit
    HEAP_TOO_DEEP,  // an allocation was refused because the thread's C stack is running out
} heap_event;

typedef struct heap {
    size_t used_bytes, limit_bytes;
    // Called from inside the allocator, if it is set.
    void (*alarm)(struct heap *self, heap_event event);
    // Private.
    lua_State *arena; // an empty state, which is the only way to have such an allocator
    lua_Alloc allocate;
    void *allocator;
    void *state_block; // the first, which holds the state's hook
    void *spare[HEAP_CLASSES];
    size_t spare_bytes;
    size_t live_bytes; // after the last full collection
    bool crowded;
} heap;

// Makes the heap's state, whose allocator's user data is the heap. NULL if there is no memory.
lua_State *heap_open(heap *h);
// Follows lua_close. Until then, another thread may still set the closed state's hook.
void heap_close(heap *h);
// Follows a full collection.
void heap_collected(heap *h);
// Frees the recycled blocks.
void heap_trim(heap *h);
// LuaJIT does not bound recursion through C functions or coroutines. From this call on, a thread
// that goes much deeper than it is now is refused memory.
void heap_note_stack(void);
bool heap_stack_is_deep(void);
