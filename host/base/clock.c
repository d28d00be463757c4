#include "base/clock.h"

#include <errno.h>
#include <stdatomic.h>
#include <time.h>

#define NS_PER_S (1000 * NS_PER_MS)

static _Atomic int64_t wall_offset_ms, steady_offset_ms;

static int64_t read_ns(clockid_t id) {
    struct timespec now;
    clock_gettime(id, &now);
    return now.tv_sec * NS_PER_S + now.tv_nsec;
}

static struct timespec to_timespec(int64_t ns) {
    return (struct timespec){ns / NS_PER_S, ns % NS_PER_S};
}

int64_t clock_monotonic_ns(void) {
    return read_ns(CLOCK_MONOTONIC);
}

int64_t clock_wall_ms(void) {
    return read_ns(CLOCK_REALTIME) / NS_PER_MS + wall_offset_ms;
}

int64_t clock_steady_ms(void) {
    return read_ns(CLOCK_BOOTTIME) / NS_PER_MS + steady_offset_ms;
}

int64_t clock_steady_ns(void) {
    return read_ns(CLOCK_BOOTTIME) + steady_offset_ms * NS_PER_MS;
}

void clock_set_steady(int64_t now_ms) {
    steady_offset_ms += now_ms - clock_steady_ms();
}

void clock_advance(int64_t by_ms) {
    wall_offset_ms += by_ms;
    steady_offset_ms += by_ms;
}

int64_t clock_advanced_ms(void) {
    return wall_offset_ms;
}

void clock_sleep_ns(int64_t duration_ns) {
    struct timespec left = to_timespec(duration_ns);
    while (nanosleep(&left, &left) != 0 && errno == EINTR) {
    }
}
