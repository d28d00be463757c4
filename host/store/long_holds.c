#include "store/long_holds.h"

#include "base/clock.h"
#include "base/log.h"

#include <inttypes.h>
#include <time.h>

#define LONG_MS 250
#define REMEMBERED_MS 60000

// Every transaction reads it twice, and the coarse clock costs a fraction of the exact one.
static int64_t coarse_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
    return now.tv_sec * 1000 + now.tv_nsec / NS_PER_MS;
}

static void advise(const long_holds *h, const char *verb, int64_t held_ms, fault *advice) {
    fault_set(advice, FAULT_UNAVAILABLE,
              "listener %.200s %s the database's writer for %" PRId64
              " ms, and every commit waits for it: block or compute before the first ctx.db call, "
              "read with ctx.db:peek, add an index, or lower its writerTimeout",
              h->listener, verb, held_ms);
}

void long_holds_begin(long_holds *h) {
    atomic_store_explicit(&h->since_ms, coarse_ms(), memory_order_relaxed);
}

void long_holds_end(long_holds *h) {
    int64_t since_ms = h->since_ms;
    if (!since_ms)
        return;
    int64_t now_ms = coarse_ms();
    if (now_ms - since_ms >= LONG_MS) {
        h->last_ms = now_ms - since_ms;
        h->last_ended_ms = now_ms;
        h->count++;
        if (!h->logged_ms || now_ms - h->logged_ms >= REMEMBERED_MS) {
            fault advice;
            advise(h, "held", now_ms - since_ms, &advice);
            log_warn("%s", advice.text);
            h->logged_ms = now_ms;
        }
    }
    atomic_store_explicit(&h->since_ms, 0, memory_order_release);
}

bool long_holds_explain(const long_holds *h, fault *advice) {
    int64_t now_ms = coarse_ms(), since_ms = h->since_ms;
    if (since_ms && now_ms - since_ms >= LONG_MS)
        advise(h, "has now held", now_ms - since_ms, advice);
    else if (h->count && now_ms - h->last_ended_ms < REMEMBERED_MS)
        advise(h, "held", h->last_ms, advice);
    else
        return false;
    return true;
}
