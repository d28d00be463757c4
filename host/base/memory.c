#include "base/memory.h"

#include <stdio.h>

static void *checked(void *block) {
    if (!block) {
        fputs("moonbean: out of memory\n", stderr);
        abort();
    }
    return block;
}

void *memory_alloc(size_t size) {
    return checked(malloc(size ? size : 1));
}

void *memory_zeroed(size_t size) {
    return checked(calloc(1, size ? size : 1));
}

void *memory_resize(void *block, size_t size) {
    return checked(realloc(block, size ? size : 1));
}

char *memory_text(bytes text) {
    if (!text.ptr)
        return NULL;
    char *copy = memory_alloc(text.len + 1);
    memcpy(copy, text.ptr, text.len);
    copy[text.len] = '\0';
    return copy;
}
