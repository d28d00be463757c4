// A borrowed byte string. It may hold NULs and need not end in one.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <string.h>
#include <strings.h>

// `ptr` is NULL for an absent string, which is not the same as an empty one.
typedef struct {
    const char *ptr;
    size_t len;
} bytes;

#define BYTES(literal) ((bytes){"" literal, sizeof(literal) - 1})
#define NO_BYTES ((bytes){NULL, 0})
// The two arguments of a "%.*s" that quotes the start of a string in an error.
#define BYTES_QUOTE(b) (int)((b).len > 200 ? 200 : (b).len), ((b).ptr ? (b).ptr : "")

static inline bytes bytes_of(const char *text) {
    return (bytes){text, text ? strlen(text) : 0};
}

static inline bool bytes_equal(bytes a, bytes b) {
    return a.len == b.len && (a.len == 0 || memcmp(a.ptr, b.ptr, a.len) == 0);
}

// In any letter case.
static inline bool bytes_is_word(bytes text, const char *word) {
    return text.len == strlen(word) &&
           (text.len == 0 || strncasecmp(text.ptr, word, text.len) == 0);
}

static inline bool bytes_start_with(bytes text, bytes prefix) {
    return text.len >= prefix.len && bytes_equal((bytes){text.ptr, prefix.len}, prefix);
}

static inline bytes bytes_after(bytes text, size_t skipped) {
    return (bytes){text.ptr + skipped, text.len - skipped};
}
