// The allocator of one Lua state: it counts, enforces the limit, and recycles small blocks.
#pragma once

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
    void *spare[HEAP_CLASSES];
    size_t spare_bytes;
    size_t live_bytes; // after the last full collection
    bool crowded;
} heap;

// A lua_Alloc, whose user data is the heap.
void *heap_allocate(void *user, void *block, size_t old_size, size_t new_size);
// Follows a full collection.
void heap_collected(heap *h);
// Frees the recycled blocks.
void heap_trim(heap *h);
// LuaJIT does not bound recursion through C functions or coroutines. From this call on, a thread
// that goes much deeper than it is now is refused memory.
void heap_note_stack(void);
bool heap_stack_is_deep(void);
