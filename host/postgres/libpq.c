#include "postgres/libpq.h"

libpq_functions libpq;

bool libpq_load(fault *f) {
    static const char *const names[] = {LIBPQ_FUNCTIONS(DYNAMIC_NAME) NULL};
    static dynamic_library library = {"libpq.so.5", names, &libpq, false};
    return dynamic_load(&library, f);
}
