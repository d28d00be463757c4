#include "base/memory.h"

#include <stdio.h>
#include <sys/mman.h>

#define OWN_PAGES_BYTES ((size_t)16 << 10)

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

void *memory_refit(void *block, size_t old_size, size_t size) {
    bool had_pages = old_size >= OWN_PAGES_BYTES;
    if (!had_pages)
        free(block);
    else if (size < OWN_PAGES_BYTES)
        munmap(block, old_size);
    if (size < OWN_PAGES_BYTES)
        return size ? memory_alloc(size) : NULL;
    block = had_pages
                ? mremap(block, old_size, size, MREMAP_MAYMOVE)
                : mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return checked(block == MAP_FAILED ? NULL : block);
}

char *memory_text(bytes text) {
    if (!text.ptr)
        return NULL;
    char *copy = memory_alloc(text.len + 1);
    memcpy(copy, text.ptr, text.len);
    copy[text.len] = '\0';
    return copy;
}
