#include "pool/containment/heap.h"

#include <lauxlib.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

// About what one cycle of the collector frees in a small state.
#define SPARE_BYTES (256 << 10)
#define SMALL_BYTES ((HEAP_CLASSES - 1) * 16 + 8)
#define LARGE_BYTES (64 << 10)
#define TOLERATED_BYTES (4 << 20)
// Lua stacks grow by doubling, so the C stack may reach twice this depth before it is checked.
#define C_STACK_BYTES (2 << 20)

static _Thread_local uintptr_t stack_floor;

void heap_note_stack(void) {
    stack_floor = (uintptr_t)__builtin_frame_address(0) - C_STACK_BYTES;
}

bool heap_stack_is_deep(void) {
    return (uintptr_t)__builtin_frame_address(0) < stack_floor;
}

// The classes are 8, 24, 40, ..., which the allocator's header rounds to a multiple of 16.
static size_t class_of(size_t size) {
    return (size + 7) / 16;
}

static size_t capacity_for(size_t size) {
    return size && size <= SMALL_BYTES ? class_of(size) * 16 + 8 : size;
}

static bool may_grow(heap *h, size_t more_bytes) {
    if (!h->alarm)
        return true;
    size_t wanted = h->used_bytes - h->spare_bytes + more_bytes;
    bool too_deep = heap_stack_is_deep();
    if (too_deep || wanted > h->limit_bytes) {
        h->alarm(h, too_deep ? HEAP_TOO_DEEP : HEAP_EXHAUSTED);
        return false;
    }
    // LuaJIT lets garbage grow as large as what is live, and does not collect when it is refused.
    bool was_crowded = h->crowded;
    h->crowded = wanted > h->limit_bytes / 8 * (was_crowded ? 6 : 7);
    // Its collector takes the same small step for a block of any size, so large ones outrun it.
    bool outrun = more_bytes >= LARGE_BYTES && wanted > 2 * h->live_bytes + TOLERATED_BYTES;
    if (outrun || (h->crowded && !was_crowded))
        h->alarm(h, HEAP_CROWDED);
    return true;
}

void heap_collected(heap *h) {
    h->live_bytes = h->used_bytes - h->spare_bytes;
}

__attribute__((noinline)) static void *resize(heap *h, void *block, size_t old_size,
                                              size_t new_size) {
    size_t before = capacity_for(old_size), after = capacity_for(new_size);
    if (after == before)
        return block;
    if (after > before && !may_grow(h, after - before))
        return NULL;
    if (block && block == h->state_block)
        return NULL; // it goes with the arena
    void *moved = h->allocate(h->allocator, block, before, after);
    if (after && !moved)
        return NULL;
    if (!h->state_block)
        h->state_block = moved;
    h->used_bytes += after - before;
    return moved;
}

static void *allocate(void *user, void *block, size_t old_size, size_t new_size) {
    heap *h = user;
    if (!block) {
        if (new_size == 0 || new_size > SMALL_BYTES || !h->spare[class_of(new_size)])
            return resize(h, NULL, 0, new_size);
        block = h->spare[class_of(new_size)];
        h->spare[class_of(new_size)] = *(void **)block;
        h->spare_bytes -= capacity_for(new_size);
        return block;
    }
    if (new_size || old_size > SMALL_BYTES || h->spare_bytes >= SPARE_BYTES)
        return resize(h, block, old_size, new_size);
    *(void **)block = h->spare[class_of(old_size)];
    h->spare[class_of(old_size)] = block;
    h->spare_bytes += capacity_for(old_size);
    return NULL;
}

void heap_trim(heap *h) {
    for (size_t i = 0; i < HEAP_CLASSES; i++) {
        while (h->spare[i]) {
            void *block = h->spare[i];
            h->spare[i] = *(void **)block;
            h->allocate(h->allocator, block, i * 16 + 8, 0);
        }
    }
    h->used_bytes -= h->spare_bytes;
    h->spare_bytes = 0;
}

lua_State *heap_open(heap *h) {
    if (!(h->arena = luaL_newstate()))
        return NULL;
    h->allocate = lua_getallocf(h->arena, &h->allocator);
    lua_State *L = lua_newstate(allocate, h);
    if (!L)
        heap_close(h);
    return L;
}

void heap_close(heap *h) {
    lua_close(h->arena);
}
