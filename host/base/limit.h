// The configurable limits. They are set once, before any thread starts.
#pragma once

#include <stddef.h>

typedef struct {
    size_t body_bytes;
    size_t header_bytes;
    size_t batch_bytes; // one request or STOMP transaction, or the sends of one handler call
    size_t selector_bytes;
    size_t nesting; // of selectors and JSON
} limit_set;

extern limit_set limits;
