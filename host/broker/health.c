#include "broker/health.h"

#include "base/log.h"
#include "base/restart.h"
#include "broker/agenda.h"
#include "store/repair.h"

#include <assert.h>
#include <inttypes.h>

#define STALL_NS (250 * NS_PER_MS)
#define LATELY_NS (10000 * NS_PER_MS)

typedef struct health {
    uint64_t reserve_bytes;
    bool beyond_repair;
    int64_t stalled_until_ns;
    fault stall_cause; // of the latest stall, and never cleared
    bool failing;      // nothing has been stored or finished since that stall began
    atomic_bool disk_low;
    _Atomic int64_t found_full_ns;
} health;

health *health_open(uint64_t reserve_bytes, bool beyond_repair) {
    health *h = NEW(health);
    h->reserve_bytes = reserve_bytes;
    h->beyond_repair = beyond_repair;
    return h;
}

// Whatever is not committed was not confirmed, so nothing is lost by going at once.
static void restart_to_repair(broker *b, const fault *f) {
    if (b->health->beyond_repair || !repair_request(b->store))
        return;
    log_error("restarting to repair the host's tables: %s", f->text);
    restart_now();
}

void health_stall(broker *b, const fault *f) {
    health *h = b->health;
    assert(f->code != FAULT_NONE);
    // A file that was truncated or replaced reads as damaged, and a restart would end its rescue.
    fault lost;
    if (!store_check_files(b->store, &lost)) {
        health_halt(b, &lost);
        return;
    }
    if (f->code == FAULT_DAMAGED)
        restart_to_repair(b, f);
    if (f->code == FAULT_NO_SPACE)
        h->found_full_ns = clock_monotonic_ns();
    if (!h->failing)
        log_error("the database is failing, and the host will keep trying: %s", f->text);
    h->failing = true;
    h->stall_cause = *f;
    h->stalled_until_ns = clock_monotonic_ns() + STALL_NS;
    agenda_wake(b);
}

void health_halt(broker *b, const fault *f) {
    b->health->stall_cause = *f;
    b->health->stalled_until_ns = INT64_MAX;
}

int64_t health_stalled_until_ns(const broker *b) {
    return b->health->stalled_until_ns;
}

void health_end_stall(broker *b) {
    b->health->stalled_until_ns = 0;
}

void health_recover(broker *b) {
    if (b->health->failing)
        log_info("the database works again");
    b->health->failing = false;
}

bool health_works(const broker *b, fault *f) {
    if (!b->health->stalled_until_ns)
        return true;
    *f = b->health->stall_cause;
    return false;
}

bool health_has_room(const broker *b, fault *f) {
    return !b->health->disk_low ||
           fault_set(f, FAULT_NO_SPACE,
                     "the database's disk is nearly full: less than the reserve of %" PRIu64
                     " bytes is left",
                     b->health->reserve_bytes);
}

uint64_t health_reserve_bytes(const broker *b) {
    return b->health->reserve_bytes;
}

bool health_disk_low(const broker *b) {
    return b->health->disk_low;
}

void health_set_disk_low(broker *b, bool low) {
    bool was_low = atomic_exchange(&b->health->disk_low, low);
    if (low && !was_low)
        log_error("the database's disk is nearly full, so producers are refused");
    else if (was_low && !low)
        log_info("the database's disk has room again");
}

bool health_lately_full(const broker *b) {
    int64_t full_ns = b->health->found_full_ns;
    return full_ns && clock_monotonic_ns() - full_ns < LATELY_NS;
}
