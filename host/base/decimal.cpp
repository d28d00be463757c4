// C++ only because both libraries are templates. Nothing here needs the C++ run-time library.
extern "C" {
#include "base/decimal.h"
}

#include <cmath>
#include <fast_float/fast_float.h>
#include <rapidjson/internal/dtoa.h>
#include <rapidjson/internal/itoa.h>

bool decimal_read_double(bytes text, double *real) {
    const char *end = text.ptr + text.len;
    auto result = fast_float::from_chars(text.ptr, end, *real);
    return result.ec == std::errc() && result.ptr == end && std::isfinite(*real);
}

bytes decimal_write_digits(uint64_t magnitude, char out[DECIMAL_SIZE]) {
    return {out, size_t(rapidjson::internal::u64toa(magnitude, out) - out)};
}

bytes decimal_write_double(double real, char out[DECIMAL_SIZE]) {
    return {out, size_t(rapidjson::internal::dtoa(real, out) - out)};
}
