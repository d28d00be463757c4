// Places in UTF-8 text, as an editor counts them.
#pragma once

#include "base/bytes.h"

// Editors hide a leading byte order mark, so it is neither content nor a column.
static inline bytes position_skip_bom(bytes text) {
    return bytes_start_with(text, BYTES("\xEF\xBB\xBF")) ? bytes_after(text, 3) : text;
}

// The line and column of a byte offset, both from 1. Columns count characters.
static inline void position_find(bytes text, size_t offset, size_t *line, size_t *column) {
    *line = *column = 1;
    for (size_t i = 0; i < offset && i < text.len; i++) {
        *line += text.ptr[i] == '\n';
        *column = text.ptr[i] == '\n' ? 1 : *column + ((text.ptr[i] & 0xC0) != 0x80);
    }
}
