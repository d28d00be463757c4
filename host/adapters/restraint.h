// What a paced link does while limits hold its listener. It fetches past held keys, fetches nothing
// for a listener that is stopped, and hands back what another host could be doing. A hand-back ends
// the session, so there is at most one in a lease.
#pragma once

#include "broker/loan.h"

// Zero-initialise it.
typedef struct {
    size_t by_key;
    int64_t stopped_until_ms;
    unsigned stops;     // back-offs and pauses of the breaker since the last hand-back
    int64_t stopped_ns; // when the present ones began, or 0
    int64_t crowded_ns; // since when held keys have kept many messages here, or 0
    int64_t handed_back_ns;
} restraint;

typedef struct {
    size_t most_room;
    size_t passed_over; // messages that were set aside since the last call, which widen the window
    bool hand_back;
} restraint_advice;

// `lease_ns` is 0 for a system that has none.
restraint_advice restraint_review(restraint *r, loan *l, size_t held, int64_t lease_ns,
                                  int64_t now_ns);
