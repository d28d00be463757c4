#include "adapters/intake.h"

#include "base/clock.h"
#include "base/lock.h"

#define FULL_COUNT 16384
#define FULL_BYTES (8 << 20)
#define MOST_BYTES (64 << 20)
#define CLOSING_PATIENCE_NS (2000 * NS_PER_MS)
#define CLOSING_RETRY_NS (10 * NS_PER_MS)

typedef ARRAY(message *) message_list;

struct intake {
    adapter_link *link;
    message_list kept; // oldest first
    size_t kept_bytes;
    message_list copies; // of the first that are kept, until the broker takes them
    size_t awaited;      // how many the commit covers
    size_t overflow;     // dropped, and not reported yet
    bool failing;        // the store refused the last offer
    fault refusal;

    confirm confirm;
    ranked_lock lock; // protects the rest, which the broker's callbacks write
    enum { ANSWER_NONE, ANSWER_COMMITTED, ANSWER_REFUSED } answer;
    fault why;
};

static void answer(confirm *c, const commit_proof *proof, const fault *why) {
    intake *it = CONTAINER_OF(c, intake, confirm);
    lock_take(&it->lock);
    it->answer = proof ? ANSWER_COMMITTED : ANSWER_REFUSED;
    if (why)
        it->why = *why;
    link_wake(it->link);
    lock_drop(&it->lock);
}

static void on_committed(confirm *c, const commit_proof *proof) {
    answer(c, proof, NULL);
}

static void on_refused(confirm *c, const fault *why) {
    answer(c, NULL, why);
}

intake *intake_open(adapter_link *l) {
    intake *it = NEW(intake);
    it->link = l;
    it->confirm = (confirm){.committed = on_committed, .refused = on_refused};
    it->lock = (ranked_lock)RANKED_LOCK(LOCK_LEAF);
    return it;
}

static void free_first(message_list *list, size_t count) {
    for (size_t i = 0; i < count; i++)
        free(list->items[i]);
    list->count -= count;
    if (list->count)
        memmove(list->items, list->items + count, list->count * sizeof(message *));
}

void intake_add(intake *it, message *m) {
    if (it->kept_bytes >= MOST_BYTES) {
        it->overflow++;
        free(m);
        return;
    }
    it->kept_bytes += m->size;
    ARRAY_PUSH(it->kept, m);
    atomic_store_explicit(&it->link->counters.in_flight, it->kept.count, memory_order_relaxed);
}

static void take_answer(intake *it) {
    lock_take(&it->lock);
    bool answered = it->answer != ANSWER_NONE, committed = it->answer == ANSWER_COMMITTED;
    if (it->answer == ANSWER_REFUSED)
        it->refusal = it->why;
    it->answer = ANSWER_NONE;
    lock_drop(&it->lock);
    if (!answered)
        return;
    it->failing = !committed;
    if (committed) {
        for (size_t i = 0; i < it->awaited; i++)
            it->kept_bytes -= it->kept.items[i]->size;
        free_first(&it->kept, it->awaited);
        it->link->counters.in_flight = it->kept.count;
    }
    it->awaited = 0;
}

// One offer at a time, so that none overtakes one that fails.
static void offer(intake *it) {
    if (it->awaited || !it->kept.count)
        return;
    size_t size = 0;
    for (size_t i = 0; i < it->kept.count && i < FULL_COUNT && size < FULL_BYTES; i++) {
        const message *m = it->kept.items[i];
        size += m->size;
        if (i == it->copies.count)
            ARRAY_PUSH(it->copies, memcpy(memory_alloc(m->size), m, m->size));
    }
    submission s = {
        .messages = it->copies.items, .message_count = it->copies.count, .confirm = &it->confirm};
    if (broker_submit(it->link->broker, &s, &it->refusal)) {
        it->awaited = it->copies.count;
        it->copies.count = 0;
    } else {
        it->failing = true;
    }
}

void intake_flush(intake *it) {
    if (it->overflow)
        link_lose(it->link, it->overflow, "they came while 64 MiB was waiting for the database");
    it->overflow = 0;
    take_answer(it);
    offer(it);
}

bool intake_full(const intake *it) {
    return it->failing || it->kept.count >= FULL_COUNT || it->kept_bytes >= FULL_BYTES ||
           broker_congested(it->link->broker);
}

void intake_close(intake *it) {
    int64_t give_up_ns = clock_monotonic_ns() + CLOSING_PATIENCE_NS;
    for (intake_flush(it); it->kept.count; take_answer(it)) {
        if (!it->awaited && it->failing && clock_monotonic_ns() > give_up_ns)
            break;
        offer(it);
        clock_sleep_ns(CLOSING_RETRY_NS);
    }
    if (it->kept.count)
        link_lose(it->link, it->kept.count, "the link stopped before they could be stored: %s",
                  it->refusal.text);
    free_first(&it->copies, it->copies.count);
    free_first(&it->kept, it->kept.count);
    free(it->copies.items);
    free(it->kept.items);
    free(it);
}
