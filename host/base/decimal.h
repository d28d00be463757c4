// Numbers to and from decimal text: fast, correctly rounded, and the same in every locale.
#pragma once

#include "base/bytes.h"

#include <stdint.h>

#define DECIMAL_SIZE 32

// Whether the text is digits alone, and their value fits.
static inline bool decimal_read_digits(bytes text, uint64_t *magnitude) {
    uint64_t sum = 0;
    for (size_t i = 0; i < text.len; i++) {
        unsigned digit = (unsigned char)text.ptr[i] - '0';
        if (digit > 9 || __builtin_mul_overflow(sum, 10, &sum) ||
            __builtin_add_overflow(sum, digit, &sum))
            return false;
    }
    *magnitude = sum;
    return text.len > 0;
}

// Whether the text is digits after an optional minus, and their value fits.
static inline bool decimal_read_integer(bytes text, int64_t *integer) {
    bool negative = text.len > 0 && text.ptr[0] == '-';
    uint64_t magnitude;
    if (!decimal_read_digits(bytes_after(text, negative), &magnitude) ||
        magnitude > (uint64_t)INT64_MAX + negative)
        return false;
    *integer = (int64_t)(negative ? 0 - magnitude : magnitude);
    return true;
}

// Whether the whole text is a finite number, such as 7, -.5 or 1.25E+3.
bool decimal_read_double(bytes text, double *real);

// These return text that lies somewhere in `out`, with no NUL.
bytes decimal_write_digits(uint64_t magnitude, char out[DECIMAL_SIZE]);
// A finite number, with a point or an exponent, in digits that read back as the same number.
bytes decimal_write_double(double real, char out[DECIMAL_SIZE]);
