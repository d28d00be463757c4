#include "base/buffer.h"

#include "base/memory.h"

#include <stdarg.h>
#include <stdio.h>

void buffer_grow(buffer *b, size_t more) {
    size_t doubled = b->capacity * 2 + 256;
    b->capacity = b->len + more > doubled ? b->len + more : doubled;
    b->ptr = memory_resize(b->ptr, b->capacity);
}

void buffer_printf(buffer *b, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    size_t size = (size_t)vsnprintf(NULL, 0, format, arguments) + 1;
    va_end(arguments);
    va_start(arguments, format);
    vsnprintf(buffer_extend(b, size), size, format, arguments);
    va_end(arguments);
    b->len--;
}

void buffer_free(buffer *b) {
    free(b->ptr);
    *b = (buffer){0};
}
