#include "broker/delivery/pace.h"

#include "base/clock.h"

#include <math.h>
#include <sys/param.h>

// These two shares of the allowance are the most that goes unused.
#define MARGIN 0.025
#define SAVED_SHARE 64
#define MOST_SAVINGS_NS (1000 * NS_PER_MS)
#define MOST_CATCHING_UP_NS (10 * NS_PER_MS)
#define LEEWAY_OF_MARGIN 0.8
// All of so short a call may have passed before its request arrived.
#define SHORT_CALL_NS (5 * NS_PER_MS)
#define USUAL_OVER_CALLS 16
#define LONGEST_NS 1e18

pace pace_of(const limit_policy *limits, bool exact) {
    if (!limits->rate_calls)
        return (pace){0};
    double period_ns = (double)limits->rate_period_ms * NS_PER_MS, margin = exact ? 0 : MARGIN;
    double interval_ns = fmin(ceil(period_ns * (1 + margin) / limits->rate_calls), LONGEST_NS);
    int64_t savings_ns = (int64_t)fmin(period_ns / 2, MOST_SAVINGS_NS);
    return (pace){(int64_t)interval_ns,
                  (int64_t)fmin(interval_ns * (MAX(limits->rate_burst, 1) - 1), LONGEST_NS),
                  (int64_t)(period_ns * margin * LEEWAY_OF_MARGIN), .savings_ns = savings_ns,
                  .most_savings_ns = savings_ns};
}

int64_t pace_start(pace *p, int64_t beat_ns, int64_t now_ns, bool waited) {
    p->savings_ns = MIN(p->savings_ns + p->interval_ns / SAVED_SHARE, p->most_savings_ns);
    bool catches_up = waited && now_ns - beat_ns <= MIN(p->leeway_ns, MOST_CATCHING_UP_NS);
    return (catches_up ? beat_ns : MAX(beat_ns, now_ns)) + p->interval_ns;
}

int64_t pace_end(pace *p, int64_t beat_ns, int64_t started_ns, int64_t now_ns,
                 unsigned later_calls) {
    int64_t took_ns = now_ns - started_ns;
    int64_t arrived_ns = now_ns - MAX(p->usual_ns - SHORT_CALL_NS, 0);
    p->usual_ns = MIN(took_ns, p->usual_ns + (took_ns - p->usual_ns) / USUAL_OVER_CALLS);
    double short_ns = (double)(arrived_ns - p->leeway_ns - beat_ns) +
                      (later_calls + 1.0) * (double)p->interval_ns;
    int64_t spent_ns = (int64_t)fmax(0, fmin(short_ns, (double)p->savings_ns));
    p->savings_ns -= spent_ns;
    return beat_ns + spent_ns;
}
