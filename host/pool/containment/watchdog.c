#include "pool/containment/watchdog.h"

#include "base/clock.h"
#include "base/lock.h"
#include "base/log.h"
#include "base/thread.h"

#include <assert.h>
#include <stdlib.h>
#include <utlist.h>

#define TICK_NS (2 * NS_PER_MS)
// After this many ticks in which no call began, it ticks slowly, or not at all if none is running.
#define TICKS_BEFORE_DOZING 10
#define DOZING_TICK_NS (10 * NS_PER_MS)
// A longer gap between ticks means that the whole process was held up, which is no call's fault.
#define LONGEST_TICK_NS (50 * NS_PER_MS)

// A watch's state is the number of its call, times CALL, plus one of these.
enum { IDLE, RUNNING, STOPPED, CALL = 4 };

static ranked_lock lock = RANKED_LOCK(LOCK_WATCHDOG); // for `watches` and their private fields
static pthread_cond_t roused = PTHREAD_COND_INITIALIZER;
static watch *watches;
static atomic_bool dozing;

static void stop_call(watch *w, uint64_t state, overrun cause) {
    if (state % CALL != RUNNING ||
        !atomic_compare_exchange_strong(&w->state, &state, state - RUNNING + STOPPED))
        return;
    w->cause = cause;
    w->stop = true;
    w->interrupt(w, cause, 0);
}

// Time is charged only between two samples of the same call, so no deadline comes early.
static void charge(watch *w, uint64_t state, int64_t elapsed_ns) {
    unsigned activity = w->activity, turn = w->writer_turn;
    if (turn != w->seen_writer_turn)
        w->writer_ns = 0;
    else if (activity & WATCH_WRITER)
        w->writer_ns += elapsed_ns;
    w->seen_writer_turn = turn;
    if (activity & WATCH_QUEUED)
        return;
    w->spent_ns += elapsed_ns;
    if (w->lingers && !(activity & WATCH_WRITER))
        w->lingers(w);
    if (state % CALL == STOPPED) {
        w->ignored_ns += activity & WATCH_IN_HOST ? 0 : elapsed_ns;
        w->interrupt(w, w->cause, w->ignored_ns);
    } else if (w->writer_ns / NS_PER_MS >= w->writer_timeout_ms) {
        stop_call(w, state, OVERRUN_WRITER_TIMEOUT);
    } else if (w->spent_ns / NS_PER_MS >= w->timeout_ms) {
        stop_call(w, state, OVERRUN_TIMEOUT);
    }
}

// Returns whether a call has begun since the last sample.
static bool sample(watch *w, int64_t elapsed_ns, bool *running) {
    uint64_t state = w->state;
    *running = *running || state % CALL != IDLE;
    if (state / CALL != w->seen_call) {
        w->seen_call = state / CALL;
        w->seen_writer_turn = w->writer_turn;
        w->spent_ns = w->writer_ns = w->ignored_ns = 0;
        return true;
    }
    if (state % CALL != IDLE)
        charge(w, state, elapsed_ns);
    return false;
}

static void *time_calls(void *unused) {
    lock_take(&lock);
    int quiet_ticks = 0;
    for (int64_t last_ns = clock_monotonic_ns();;) {
        // Set before sampling: a call that the samples miss sees it, and rouses this thread.
        dozing = quiet_ticks >= TICKS_BEFORE_DOZING;
        int64_t now_ns = clock_monotonic_ns(), elapsed_ns = now_ns - last_ns;
        last_ns = now_ns;
        bool begun = false, running = false;
        for (watch *w = watches; w; w = w->next)
            begun |=
                sample(w, elapsed_ns < LONGEST_TICK_NS ? elapsed_ns : LONGEST_TICK_NS, &running);
        quiet_ticks = begun ? 0 : quiet_ticks + !dozing;
        dozing = dozing && !begun;
        if (dozing && !running)
            lock_wait(&roused, &lock);
        else
            lock_wait_until(&roused, &lock, now_ns + (dozing ? DOZING_TICK_NS : TICK_NS));
    }
    return unused;
}

static void start_watchdog(void) {
    fault f;
    if (!thread_start(THREAD_WATCHDOG, time_calls, NULL, NULL, &f)) {
        log_error("%s", f.text);
        abort();
    }
}

void watchdog_add(watch *w) {
    static pthread_once_t started = PTHREAD_ONCE_INIT;
    pthread_once(&started, start_watchdog);
    lock_take(&lock);
    DL_APPEND(watches, w);
    lock_drop(&lock);
}

void watchdog_remove(watch *w) {
    lock_take(&lock);
    DL_DELETE(watches, w);
    lock_drop(&lock);
}

void watch_begin(watch *w, int64_t timeout_ms, int64_t writer_timeout_ms) {
    atomic_store_explicit(&w->timeout_ms, timeout_ms, memory_order_relaxed);
    atomic_store_explicit(&w->writer_timeout_ms, writer_timeout_ms, memory_order_relaxed);
    atomic_store_explicit(&w->activity, 0, memory_order_relaxed);
    w->state = atomic_load_explicit(&w->state, memory_order_relaxed) + CALL + RUNNING;
    if (!dozing)
        return;
    lock_take(&lock);
    pthread_cond_signal(&roused);
    lock_drop(&lock);
}

overrun watch_end(watch *w) {
    uint64_t idle = atomic_load_explicit(&w->state, memory_order_relaxed) / CALL * CALL;
    if (atomic_exchange(&w->state, idle) % CALL != STOPPED)
        return OVERRUN_NONE;
    lock_take(&lock);
    overrun cause = w->cause;
    w->stop = false;
    lock_drop(&lock);
    return cause;
}

int64_t watch_remaining_ms(watch *w) {
    lock_take(&lock);
    int64_t spent_ms = w->seen_call == w->state / CALL ? w->spent_ns / NS_PER_MS : 0;
    lock_drop(&lock);
    return w->timeout_ms > spent_ms ? w->timeout_ms - spent_ms : 0;
}

void watch_expire(watch *w) {
    lock_take(&lock);
    stop_call(w, w->state, OVERRUN_TIMEOUT);
    lock_drop(&lock);
}
