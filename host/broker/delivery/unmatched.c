#include "broker/delivery/unmatched.h"

#include "broker/queues/loader.h"

#define CLAIMS_PER_STEP 16

static bool selective(const queue *q) {
    for (const cursor *k = outlet_cursors(q); k; k = k->sibling)
        if (!k->selector)
            return false;
    return outlet_cursors(q) != NULL;
}

static bool is_unmatched(const claim *c, unsigned slot, const message *m) {
    for (const cursor *k = c->queue->outlet->cursors; k; k = k->sibling)
        if (selector_matches(k->selector, m, claim_attempts(c, slot) + 1))
            return false;
    return true;
}

bool unmatched_ask(queue *q) {
    if (!selective(q) || q->outlet->unmatched.asked)
        return false;
    return q->outlet->unmatched.asked = true;
}

static void count_claim(const claim *c) {
    for (uint64_t slots = claim_present(c); slots; slots &= slots - 1) {
        const message *m = c->segment->messages[FIRST_SLOT(slots)];
        c->queue->outlet->unmatched.count += m && is_unmatched(c, FIRST_SLOT(slots), m);
    }
}

// Returns whether the lane may have more.
static bool count_next(queue *q, int lane) {
    int64_t *next = &q->outlet->unmatched.next[lane], from = *next;
    claim *c;
    if (!selective(q) ||
        !loader_find(q, LANE_START(lane) | from, LANE_START(lane + 1), LOAD_ON_READER, &c) || !c)
        return false;
    bool stored = c->storage == CLAIM_STORED || c->storage == CLAIM_VOID;
    // The selectors may have changed during the read, and the count begun again.
    if (stored && *next == from && selective(q)) {
        count_claim(c);
        *next = c->key + 1;
    }
    claim_unpin(c);
    return stored;
}

bool unmatched_step(queue *q) {
    int left = CLAIMS_PER_STEP;
    for (int lane = 0; lane < LANE_COUNT; lane++)
        while (count_next(q, lane))
            if (--left == 0)
                return true;
    return q->outlet->unmatched.asked = false;
}

void unmatched_leave(const claim *c, unsigned slot, const message *m) {
    unmatched_tally *tally = &c->queue->outlet->unmatched;
    int lane = LANE_OF(c->key);
    if (tally->count && lane < LANE_COUNT && c->key < tally->next[lane] && is_unmatched(c, slot, m))
        tally->count--;
}
