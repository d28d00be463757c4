// The arithmetic of a rate limit. Each key, or the listener as a whole, has a beat: the time when
// its next call is due, which every call moves on by an interval. Times are on the steady clock.
//
// A server counts requests as they arrive, and each arrives at some moment between the start of its
// call and the end. So that no window of the server's sees one too many, the interval is a little
// longer than the limit says, and a call that took unusually long puts the beat back.
#pragma once

#include "broker/types.h"

typedef struct {
    int64_t interval_ns;                 // 0 for no limit
    int64_t burst_ns;                    // how long before the beat a call may start
    int64_t leeway_ns;                   // how late a request may arrive without harm
    int64_t usual_ns;                    // about the least that calls take
    int64_t savings_ns, most_savings_ns; // for putting beats back
} pace;

// With `exact` the interval is as the limit says, for a clock that a test moves.
pace pace_of(const limit_policy *limits, bool exact);
// The beat after a call that starts now. One that has `waited` for the beat makes up for being
// woken late.
int64_t pace_start(pace *p, int64_t beat_ns, int64_t now_ns, bool waited);
// The beat after a call has ended, when `later_calls` have started since it did.
int64_t pace_end(pace *p, int64_t beat_ns, int64_t started_ns, int64_t now_ns,
                 unsigned later_calls);
