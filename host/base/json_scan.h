// Checks JSON text and lists its values, so that Lua's tables can be made at their final size and
// no Lua error ever crosses the parser.
#pragma once

#include "base/buffer.h"

#include <stdint.h>

#define JSON_SCAN_MAX_BYTES ((UINT32_C(1) << 29) - 1)
// The text is checked in blocks, so it needs this much room after it.
#define JSON_SCAN_PADDING 32

enum { JSON_NULL, JSON_FALSE, JSON_TRUE, JSON_NUMBER, JSON_STRING, JSON_ARRAY, JSON_OBJECT };

// An array is followed by its elements, and an object by a string and a value for each member.
typedef struct {
    uint32_t offset; // of a number's or a string's bytes in the scan's `text`
    uint32_t kind : 3;
    uint32_t length : 29; // of those bytes, or the count of elements or members
} json_token;

typedef struct {
    char *text;         // the caller's room for a copy, in which strings are unescaped
    json_token *tokens; // the caller's room for json_scan_capacity of them
    size_t nesting;
    const char *error; // NULL if the nesting is too deep; it lasts until the thread's next scan
    size_t error_offset;
    size_t token_count;
} json_scan;

// Every token takes two bytes, but for the last one and for brackets that are never closed.
static inline size_t json_scan_capacity(size_t text_len, size_t nesting) {
    return (text_len + (text_len < nesting ? text_len : nesting)) / 2 + 2;
}

// The bytes that a text's tokens and its copy need, in that order.
static inline size_t json_scan_room(size_t text_len, size_t nesting) {
    return json_scan_capacity(text_len, nesting) * sizeof(json_token) + text_len +
           JSON_SCAN_PADDING;
}

static inline json_scan json_scan_in(void *room, size_t text_len, size_t nesting) {
    json_token *tokens = room;
    return (json_scan){
        .text = (char *)(tokens + json_scan_capacity(text_len, nesting)), tokens, nesting};
}

bool json_scan_text(json_scan *scan, bytes source);

// A finished scan in one block: its tokens, and then the text that they point into.
typedef struct {
    uint32_t token_count;
    json_token tokens[];
} json_packed;

// Scans the text ahead of its decoding, and appends a json_packed to `out`, which must hold nothing
// else. It appends nothing for text that is not JSON: decoding that reports the error.
void json_scan_ahead(bytes source, buffer *scratch, buffer *out);
