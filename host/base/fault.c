#include "base/fault.h"

#include <assert.h>
#include <stdarg.h>
#include <stdio.h>

bool fault_set(fault *f, fault_code code, const char *format, ...) {
    assert(code != FAULT_NONE);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(f->text, sizeof f->text, format, arguments);
    va_end(arguments);
    f->code = code;
    return false;
}

const char *fault_name(fault_code code) {
    static const char *const names[] = {"none",      "invalid",     "too_large", "denied",
                                        "not_found", "conflict",    "full",      "over_quota",
                                        "no_space",  "unavailable", "damaged",   "system"};
    return names[code];
}

fault_code fault_named(bytes name, fault_code otherwise) {
    for (fault_code code = FAULT_INVALID; code <= FAULT_SYSTEM; code++)
        if (bytes_equal(name, bytes_of(fault_name(code))))
            return code;
    return otherwise;
}
