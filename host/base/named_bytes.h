// A name and its value, such as an HTTP header.
#pragma once

#include "base/bytes.h"

#include <stdlib.h>

typedef struct {
    bytes name, value;
} named_bytes;

static inline int named_bytes_compare(const void *a, const void *b) {
    bytes x = ((const named_bytes *)a)->name, y = ((const named_bytes *)b)->name;
    if (x.len != y.len)
        return x.len < y.len ? -1 : 1;
    int order = memcmp(x.ptr, y.ptr, x.len);
    return order ? order : x.ptr < y.ptr ? -1 : 1;
}

// Brings the repeats of each name together, in the order that they have in the text they point
// into.
static inline void named_bytes_sort(named_bytes *list, size_t count) {
    if (count)
        qsort(list, count, sizeof *list, named_bytes_compare);
}
