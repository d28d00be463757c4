#include "base/limit.h"

limit_set limits = {
    .body_bytes = (size_t)16 << 20,
    .header_bytes = (size_t)64 << 10,
    .batch_bytes = (size_t)64 << 20,
    .selector_bytes = (size_t)64 << 10,
    .nesting = 200,
};
