#include "modules/http_slot.h"

#include "base/clock.h"
#include "base/descriptors.h"
#include "base/lock.h"
#include "base/memory.h"

#include <utlist.h>

// A handle has a pair of sockets to wake itself.
#define HANDLE_DESCRIPTORS 2
// The resolver has a pair too, and its own files and sockets. Then two addresses may be tried at
// once, and the certificates are read.
#define CONNECTING_DESCRIPTORS 5
#define ALWAYS_KEPT 4
// Ports give descriptors back without a word.
#define POLL_NS (50 * NS_PER_MS)

typedef struct waiter {
    pthread_cond_t turn;
    struct waiter *prev, *next;
} waiter;

static ranked_lock lock = RANKED_LOCK(LOCK_LEAF); // guards what follows
static http_slot *idle;                           // most recently used first
static size_t idle_count;
static waiter *waiters;

static void wake_first(void) {
    if (waiters)
        pthread_cond_signal(&waiters->turn);
}

static http_slot *take_idle(http_slot *slot) {
    DL_DELETE(idle, slot);
    idle_count--;
    return slot;
}

static void close_slot(http_slot *slot) {
    if (slot->handle)
        slot->close_handle(slot->handle);
    descriptors_count_for_calls(-(ptrdiff_t)slot->descriptors);
    free(slot);
}

static http_slot *try_to_take(void) {
    for (;;) {
        size_t needed = CONNECTING_DESCRIPTORS + (idle ? 0 : HANDLE_DESCRIPTORS);
        if (descriptors_take_for_calls(needed)) {
            http_slot *slot = idle ? take_idle(idle) : NEW(http_slot);
            slot->descriptors += needed;
            return slot;
        }
        if (idle_count < 2)
            return NULL;
        close_slot(take_idle(idle->prev));
    }
}

http_slot *http_slot_take(void) {
    waiter self = {.turn = PTHREAD_COND_INITIALIZER};
    http_slot *slot = NULL;
    lock_take(&lock);
    DL_APPEND(waiters, &self);
    while (waiters != &self)
        lock_wait(&self.turn, &lock);
    while (!(slot = try_to_take()))
        lock_wait_until(&self.turn, &lock, clock_monotonic_ns() + POLL_NS);
    DL_DELETE(waiters, &self);
    wake_first();
    lock_drop(&lock);
    pthread_cond_destroy(&self.turn);
    return slot;
}

static void recount(http_slot *slot) {
    size_t now = HANDLE_DESCRIPTORS + slot->sockets;
    descriptors_count_for_calls((ptrdiff_t)now - (ptrdiff_t)slot->descriptors);
    slot->descriptors = now;
    wake_first();
}

void http_slot_connected(http_slot *slot) {
    lock_take(&lock);
    recount(slot);
    lock_drop(&lock);
}

void http_slot_return(http_slot *slot) {
    lock_take(&lock);
    recount(slot);
    bool kept = idle_count < ALWAYS_KEPT || descriptors_spare() > descriptors_shared() / 2;
    if (kept) {
        DL_PREPEND(idle, slot);
        idle_count++;
    }
    lock_drop(&lock);
    if (!kept)
        close_slot(slot);
}

void http_slot_close_oldest(void) {
    lock_take(&lock);
    http_slot *oldest = idle ? take_idle(idle->prev) : NULL;
    lock_drop(&lock);
    if (oldest)
        close_slot(oldest);
}
