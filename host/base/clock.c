#include "base/clock.h"

#include <errno.h>
#include <stdatomic.h>
#include <time.h>

#define NS_PER_S (1000 * NS_PER_MS)

static _Atomic int64_t wall_offset_ms, steady_offset_ms;
static _Atomic int64_t stopped_wall_ns, stopped_steady_ns; // 0 while they run

static int64_t read_ns(clockid_t id) {
    struct timespec now;
    clock_gettime(id, &now);
    return now.tv_sec * NS_PER_S + now.tv_nsec;
}

static int64_t read_unless_stopped(clockid_t id, int64_t stopped_ns) {
    return stopped_ns ? stopped_ns : read_ns(id);
}

static struct timespec to_timespec(int64_t ns) {
    return (struct timespec){ns / NS_PER_S, ns % NS_PER_S};
}

int64_t clock_monotonic_ns(void) {
    return read_ns(CLOCK_MONOTONIC);
}

int64_t clock_wall_ms(void) {
    return read_unless_stopped(CLOCK_REALTIME, stopped_wall_ns) / NS_PER_MS + wall_offset_ms;
}

int64_t clock_steady_ms(void) {
    return clock_steady_ns() / NS_PER_MS;
}

int64_t clock_steady_ns(void) {
    return read_unless_stopped(CLOCK_BOOTTIME, stopped_steady_ns) + steady_offset_ms * NS_PER_MS;
}

void clock_set_steady(int64_t now_ms) {
    steady_offset_ms += now_ms - clock_steady_ms();
}

void clock_advance(int64_t by_ms) {
    wall_offset_ms += by_ms;
    steady_offset_ms += by_ms;
}

void clock_stop(bool stopped) {
    stopped_wall_ns = stopped ? read_ns(CLOCK_REALTIME) : 0;
    stopped_steady_ns = stopped ? read_ns(CLOCK_BOOTTIME) : 0;
}

int64_t clock_advanced_ms(void) {
    return wall_offset_ms;
}

void clock_sleep_ns(int64_t duration_ns) {
    struct timespec left = to_timespec(duration_ns);
    while (nanosleep(&left, &left) != 0 && errno == EINTR) {
    }
}
