// Allocation that cannot fail: the host bounds what it asks for, and aborts if that is refused.
// Everything returned here is released with free(), unless it says otherwise.
#pragma once

#include "base/bytes.h"

#include <stdint.h>
#include <stdlib.h>

void *memory_alloc(size_t size);
void *memory_zeroed(size_t size);
void *memory_resize(void *block, size_t size);
// A NUL-terminated copy, or NULL for an absent string.
char *memory_text(bytes text);
// For blocks that grow side by side, which would leave holes in the heap: a large one gets pages of
// its own. The contents are lost. A size of 0 stands for no block, and is how one is released.
void *memory_refit(void *block, size_t old_size, size_t size);

#define CACHE_LINE_BYTES 64

// The bytes need not exist. GCC would drop a function that did nothing but __builtin_prefetch.
static inline void memory_prefetch(const void *start, size_t size) {
    for (size_t offset = 0; offset < size; offset += CACHE_LINE_BYTES)
        __builtin_prefetch((const void *)((uintptr_t)start + offset)); // NOLINT(*-int-to-ptr)
    __asm__ volatile("");
}

#define NEW(type) ((type *)memory_zeroed(sizeof(type)))
#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define CONTAINER_OF(pointer, type, member) ((type *)((char *)(pointer)-offsetof(type, member)))

// A growable array. Zero-initialise it, and free `items`.
#define ARRAY(type)                                                                                \
    struct {                                                                                       \
        __typeof__(type) *items;                                                                   \
        size_t count, capacity;                                                                    \
    }

#define ARRAY_PUSH(array, ...)                                                                     \
    do {                                                                                           \
        if (!(array).items || (array).count == (array).capacity) {                                 \
            (array).capacity = (array).capacity * 2 + 4;                                           \
            (array).items =                                                                        \
                memory_resize((array).items, (array).capacity * sizeof(*(array).items));           \
        }                                                                                          \
        (array).items[(array).count++] = (__VA_ARGS__);                                            \
    } while (0)

#define ARRAY_INSERT(array, index, ...)                                                            \
    do {                                                                                           \
        ARRAY_PUSH(array, __VA_ARGS__);                                                            \
        memmove((array).items + (index) + 1, (array).items + (index),                              \
                ((array).count - 1 - (index)) * sizeof(*(array).items));                           \
        (array).items[index] = (__VA_ARGS__);                                                      \
    } while (0)

#define ARRAY_REMOVE(array, index)                                                                 \
    memmove((array).items + (index), (array).items + (index) + 1,                                  \
            (--(array).count - (index)) * sizeof(*(array).items))
