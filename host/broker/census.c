#include "broker/census.h"

#include "broker/run.h"

#define RUNS_PER_STEP 16

static bool selective(const queue *q) {
    for (const view *v = q->views; v; v = v->sibling)
        if (!v->selector)
            return false;
    return q->views != NULL;
}

static bool unmatched(const run *r, unsigned slot) {
    for (const view *v = r->queue->views; v; v = v->sibling)
        if (selector_matches(v->selector, r->segment->messages[slot], run_attempts(r, slot) + 1))
            return false;
    return true;
}

void census_ask(queue *q) {
    if (q->census.asked || !selective(q))
        return;
    q->census.asked = true;
    ARRAY_PUSH(q->broker->counting, q);
}

// Returns whether it has caught up.
static bool count_some(queue *q) {
    int left = RUNS_PER_STEP;
    for (int lane = 0; lane < LANE_COUNT; lane++) {
        int64_t *next = &q->census.next[lane];
        run *r;
        while (run_find(q, LANE_START(lane) | *next, LANE_START(lane + 1), &r) && r) {
            bool stored = r->state == RUN_STORED || r->state == RUN_VOID;
            for (uint64_t slots = stored ? r->present : 0; slots; slots &= slots - 1)
                q->census.unmatched += unmatched(r, FIRST_SLOT(slots));
            if (stored)
                *next = r->key + 1;
            run_unpin(r);
            if (!stored)
                break;
            if (--left == 0)
                return false;
        }
    }
    return true;
}

bool census_step(broker *b) {
    if (b->counting.count == 0)
        return false;
    queue *q = b->counting.items[0];
    ARRAY_REMOVE(b->counting, 0);
    q->census.asked = selective(q) && !count_some(q);
    if (q->census.asked)
        ARRAY_PUSH(b->counting, q);
    return b->counting.count > 0;
}

void census_leave(run *r, unsigned slot) {
    census *c = &r->queue->census;
    int lane = LANE_OF(r->key);
    if (lane < LANE_COUNT && r->key < c->next[lane] && unmatched(r, slot))
        c->unmatched--;
}
