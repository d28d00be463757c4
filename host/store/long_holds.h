// Notices when one listener's calls hold the writer for so long that everybody else feels it.
#pragma once

#include "base/fault.h"

#include <stdatomic.h>
#include <stdint.h>

// Zero-initialise it, and set the name. Only the writer's holder changes it.
typedef struct {
    const char *listener;
    _Atomic int64_t since_ms; // 0 unless it holds the writer
    _Atomic int64_t count, last_ms, last_ended_ms;
    int64_t logged_ms;
} long_holds;

void long_holds_begin(long_holds *h);
// Logs a long one, at most once a minute. Does nothing unless a hold has begun.
void long_holds_end(long_holds *h);
// Whether one is in progress or was in the last minute, with advice. Any thread may call it.
bool long_holds_explain(const long_holds *h, fault *advice);
