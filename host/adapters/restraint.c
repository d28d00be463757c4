#include "adapters/restraint.h"

#include "base/clock.h"

#define USUAL_LEASE_NS (30000 * NS_PER_MS)
// A stop of less than this share of a lease is waited out.
#define SHORT_STOPS_PER_LEASE 6
// A breaker's probes go through this many messages before those are handed back, so that one that
// can never succeed is not the only one tried.
#define STOPS_PER_HAND_BACK 8
#define CROWD 256
#define CROWDED_LEASES 10

static bool stop_is_long(restraint *r, const loan_holds *holds, int64_t lease_ns, int64_t now_ns) {
    if (!holds->stopped_until_ms) {
        r->stopped_ns = 0;
        return false;
    }
    if (!r->stopped_ns) {
        r->stopped_ns = now_ns;
        r->stops = STOPS_PER_HAND_BACK;
    }
    r->stops += holds->stopped_until_ms != r->stopped_until_ms;
    r->stopped_until_ms = holds->stopped_until_ms;
    int64_t left_ns = (holds->stopped_until_ms - clock_steady_ms()) * NS_PER_MS;
    return r->stops >= STOPS_PER_HAND_BACK && left_ns > 0 &&
           now_ns + left_ns - r->stopped_ns > lease_ns / SHORT_STOPS_PER_LEASE;
}

restraint_advice restraint_review(restraint *r, loan *l, size_t held, int64_t lease_ns,
                                  int64_t now_ns) {
    loan_holds holds = loan_read_holds(l);
    restraint_advice advice = {
        SIZE_MAX, .passed_over = holds.by_key > r->by_key ? holds.by_key - r->by_key : 0};
    lease_ns = lease_ns ? lease_ns : USUAL_LEASE_NS;
    r->by_key = holds.by_key;
    // Each probe has a message that is new here.
    if (holds.stopped_until_ms)
        advice.most_room = holds.probes && (holds.stopped_until_ms <= clock_steady_ms() ||
                                            (r->stops && held <= r->stops));
    if (holds.by_key < CROWD || !r->crowded_ns)
        r->crowded_ns = holds.by_key < CROWD ? 0 : now_ns;
    bool crowded = r->crowded_ns && now_ns - r->crowded_ns > CROWDED_LEASES * lease_ns;
    advice.hand_back = (stop_is_long(r, &holds, lease_ns, now_ns) || crowded) &&
                       (!r->handed_back_ns || now_ns - r->handed_back_ns > lease_ns);
    if (advice.hand_back) {
        r->stops = 0;
        r->crowded_ns = 0;
        r->handed_back_ns = now_ns;
    }
    advice.hand_back &= held > 0;
    return advice;
}
