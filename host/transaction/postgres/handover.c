#include "transaction/postgres/handover.h"

#include "base/lock.h"
#include "base/memory.h"

#include <utlist.h>

// On the stack of a worker that waits.
typedef struct waiter {
    pthread_cond_t woken;
    bool served;
    struct waiter *prev, *next;
} waiter;

struct handover {
    ranked_lock lock; // protects the rest
    bool held;
    waiter *line;
    size_t waiting;
    size_t early; // so many at the front were waiting before the transaction began
    size_t suspended;
    void *work;
};

handover *handover_open(void) {
    handover *h = NEW(handover);
    h->lock = (ranked_lock)RANKED_LOCK(LOCK_LEAF);
    return h;
}

void handover_close(handover *h) {
    free(h);
}

void *handover_take(handover *h) {
    waiter self = {.woken = PTHREAD_COND_INITIALIZER};
    lock_take(&h->lock);
    if (h->held) {
        DL_APPEND(h->line, &self);
        h->waiting++;
        while (!self.served)
            lock_wait(&self.woken, &h->lock);
    }
    h->held = true;
    h->suspended -= h->suspended > 0;
    void *work = h->work;
    h->early = work ? h->early - 1 : h->waiting;
    lock_drop(&h->lock);
    pthread_cond_destroy(&self.woken);
    return work; // NOLINT(clang-analyzer-core.StackAddressEscape): handover_give has unlinked it
}

bool handover_is_wanted(handover *h) {
    lock_take(&h->lock);
    bool wanted = h->early && !h->suspended;
    lock_drop(&h->lock);
    return wanted;
}

void handover_give(handover *h, void *work) {
    lock_take(&h->lock);
    waiter *next = h->line;
    h->work = work;
    h->held = next;
    if (next) {
        DL_DELETE(h->line, next);
        h->waiting--;
        next->served = true;
        pthread_cond_signal(&next->woken);
    }
    lock_drop(&h->lock);
}

void handover_suspend(handover *h, size_t holders) {
    lock_take(&h->lock);
    h->suspended = holders;
    lock_drop(&h->lock);
}
