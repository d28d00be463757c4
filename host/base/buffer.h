// A growable byte string. Zero-initialise it; set `len` to 0 to reuse it.
#pragma once

#include "base/bytes.h"

typedef struct {
    char *ptr;
    size_t len, capacity;
} buffer;

void buffer_grow(buffer *b, size_t more);
void buffer_printf(buffer *b, const char *format, ...) __attribute__((format(printf, 2, 3)));
void buffer_free(buffer *b);

// Lengthens the buffer by `more` bytes, which the caller fills in.
static inline char *buffer_extend(buffer *b, size_t more) {
    if (!b->ptr || b->capacity - b->len < more)
        buffer_grow(b, more);
    b->len += more;
    return b->ptr + b->len - more;
}

static inline void buffer_append(buffer *b, bytes text) {
    if (text.len)
        memcpy(buffer_extend(b, text.len), text.ptr, text.len);
}

static inline void buffer_put(buffer *b, char byte) {
    *buffer_extend(b, 1) = byte;
}

static inline bytes buffer_bytes(const buffer *b) {
    return (bytes){b->ptr ? b->ptr : "", b->len};
}
