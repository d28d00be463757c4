// A circuit breaker. Zero-initialised, it is closed, and never opens.
//
//   closed --failures in a row--> open --a pause--> one call probes --success--> closed
//                                  ^------------------failure--/
#pragma once

#include "broker/types.h"

typedef enum {
    CALL_SUCCEEDED,
    CALL_FAILED,
    CALL_SUSPECT, // a failure that one message may explain: it counts, but leaves the next to open
                  // it
    CALL_UNDECIDED,
} call_result;

typedef struct {
    unsigned most_failures; // 0 for no breaker
    int64_t pause_ms;
    unsigned failures, calls; // in a row; in progress
    int64_t probe_ms;         // when the next probe is due, on the steady clock; 0 while closed
    bool probing;
} breaker;

bool breaker_admits(const breaker *b, int64_t now_ms);
// Returns whether the call is a probe.
bool breaker_begin_call(breaker *b);
// Returns whether that has changed `probe_ms`.
bool breaker_end_call(breaker *b, bool probe, call_result result, int64_t now_ms);
