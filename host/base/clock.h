// The three clocks. Any thread may read them.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define NS_PER_MS INT64_C(1000000)

// For timeouts and measurements. It never steps.
int64_t clock_monotonic_ns(void);
// Epoch milliseconds, for the times that users see. It steps when the system's clock does.
int64_t clock_wall_ms(void);
// For stored deadlines. It starts near the wall clock but never steps, so that setting the system's
// clock neither expires messages nor strands them.
int64_t clock_steady_ms(void);
int64_t clock_steady_ns(void);
// Makes the steady clock read `now_ms`. The store calls this once, as it opens.
void clock_set_steady(int64_t now_ms);
// Moves the wall and steady clocks forwards, for users' tests.
void clock_advance(int64_t by_ms);
// While they are stopped, nothing else moves those two.
void clock_stop(bool stopped);
// How far clock_advance has moved them, for deadlines that go by a server's clock.
int64_t clock_advanced_ms(void);

void clock_sleep_ns(int64_t duration_ns);
