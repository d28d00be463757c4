#include "broker/delivery/breaker.h"

// Once calls have begun to fail, no more start than it would take to open it.
bool breaker_admits(const breaker *b, int64_t now_ms) {
    if (b->probe_ms)
        return now_ms >= b->probe_ms && !b->probing;
    return !b->failures || !b->calls || b->failures + b->calls < b->most_failures;
}

bool breaker_begin_call(breaker *b) {
    b->calls++;
    return b->probing = b->probe_ms != 0;
}

bool breaker_end_call(breaker *b, bool probe, call_result result, int64_t now_ms) {
    b->calls--;
    b->probing &= !probe;
    // A call that began before it opened says nothing about the present.
    if (!b->most_failures || result == CALL_UNDECIDED || (b->probe_ms && !probe))
        return false;
    bool failed = result != CALL_SUCCEEDED;
    b->failures = failed && !probe ? b->failures + 1 : 0;
    bool opens = probe ? failed : result == CALL_FAILED && b->failures >= b->most_failures;
    b->probe_ms = opens ? now_ms + b->pause_ms : 0;
    return opens || probe;
}
