#pragma once

#include "base/bytes.h"

// The length of the well-formed UTF-8 character that starts the text, or 0 if there is none.
static inline size_t utf8_length(bytes text) {
    const unsigned char *p = (const unsigned char *)text.ptr;
    if (text.len == 0)
        return 0;
    if (p[0] < 0x80)
        return 1;
    size_t length = p[0] >= 0xF0 ? 4 : p[0] >= 0xE0 ? 3 : 2;
    if (p[0] < 0xC2 || p[0] > 0xF4 || text.len < length)
        return 0;
    // The second byte rules out overlong forms, surrogates and anything past U+10FFFF.
    unsigned lowest = p[0] == 0xE0 ? 0xA0 : p[0] == 0xF0 ? 0x90 : 0x80;
    unsigned highest = p[0] == 0xED ? 0x9F : p[0] == 0xF4 ? 0x8F : 0xBF;
    if (p[1] < lowest || p[1] > highest)
        return 0;
    for (size_t i = 2; i < length; i++)
        if ((p[i] & 0xC0) != 0x80)
            return 0;
    return length;
}

// The longest start of the text that fits in `most` bytes and splits no character.
static inline bytes utf8_cut(bytes text, size_t most) {
    if (text.len <= most)
        return text;
    for (int i = 0; i < 3 && most > 0 && (text.ptr[most] & 0xC0) == 0x80; i++)
        most--;
    return (bytes){text.ptr, most};
}
