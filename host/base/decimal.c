#include "base/decimal.h"

#include "base/memory.h"

#include <locale.h>
#include <math.h>
#include <stdio.h>

// Up to this many digits are exact in a double, as are these powers of ten. One division of the one
// by the other is then correctly rounded, which covers prices and most other numbers.
#define EXACT_DIGITS 15
static const double powers[EXACT_DIGITS + 1] = {1e0, 1e1, 1e2,  1e3,  1e4,  1e5,  1e6,  1e7,
                                                1e8, 1e9, 1e10, 1e11, 1e12, 1e13, 1e14, 1e15};

// A listener can call os.setlocale, which would change the point for the whole process.
static locale_t enter_c_locale(void) {
    return uselocale(newlocale(LC_ALL_MASK, "C", (locale_t)0));
}

static void leave_c_locale(locale_t before) {
    freelocale(uselocale(before));
}

static bool read_with_strtod(bytes text, double *real) {
    char *copy = memory_text(text), *end = copy;
    if (strspn(copy, "0123456789+-.eE") == text.len && copy[0] != '+') {
        locale_t before = enter_c_locale();
        *real = strtod(copy, &end);
        leave_c_locale(before);
    }
    bool whole = end == copy + text.len;
    free(copy);
    return whole && isfinite(*real);
}

bool decimal_read_double(bytes text, double *real) {
    if (text.len == 0)
        return false;
    bool negative = text.ptr[0] == '-';
    uint64_t digits = 0;
    size_t count = 0, point = 0; // the point's place from 1, if there is one
    for (size_t i = negative; i < text.len; i++) {
        unsigned digit = (unsigned char)text.ptr[i] - '0';
        if (digit <= 9 && count++ < EXACT_DIGITS)
            digits = digits * 10 + digit;
        else if (text.ptr[i] == '.' && !point)
            point = i + 1;
        else
            return count > 0 && read_with_strtod(text, real);
    }
    double magnitude = (double)digits / powers[point ? text.len - point : 0];
    *real = negative ? -magnitude : magnitude;
    return count > 0;
}

// Writes backwards from `end`, with at least `least` digits, and returns the start.
static char *write_backwards(char *end, uint64_t magnitude, int least) {
    for (; magnitude || least > 0; magnitude /= 10, least--)
        *--end = (char)('0' + magnitude % 10);
    return end;
}

bytes decimal_write_digits(uint64_t magnitude, char out[DECIMAL_SIZE]) {
    char *end = out + DECIMAL_SIZE, *start = write_backwards(end, magnitude, 1);
    return (bytes){start, end - start};
}

static bytes write_with_printf(double real, char out[DECIMAL_SIZE]) {
    locale_t before = enter_c_locale();
    int length, precision = EXACT_DIGITS;
    do {
        length = snprintf(out, DECIMAL_SIZE, "%.*g", precision, real);
    } while (++precision <= 17 && strtod(out, NULL) != real);
    leave_c_locale(before);
    if (!strpbrk(out, ".e"))
        length += snprintf(out + length, DECIMAL_SIZE - length, ".0");
    return (bytes){out, length};
}

bytes decimal_write_double(double real, char out[DECIMAL_SIZE]) {
    double magnitude = fabs(real);
    for (int places = 1; places <= EXACT_DIGITS; places++) {
        double scaled = magnitude * powers[places];
        if (scaled >= powers[EXACT_DIGITS])
            break;
        uint64_t digits = (uint64_t)llrint(scaled), unit = (uint64_t)powers[places];
        if ((double)digits / powers[places] != magnitude)
            continue;
        char *end = out + DECIMAL_SIZE, *start = write_backwards(end, digits % unit, places);
        *--start = '.';
        start = write_backwards(start, digits / unit, 1);
        if (signbit(real))
            *--start = '-';
        return (bytes){start, end - start};
    }
    return write_with_printf(real, out);
}
