#include "transaction/flow.h"

#include "base/clock.h"
#include "base/limit.h"
#include "broker/delivery/steps.h"

bool flow_set_timer(transaction *t, bytes key, message *m, int64_t delay_ms, fault *f) {
    size_t size = sizeof(timer_change) + key.len + (m ? m->size : 0);
    if (t->timers.count && t->timer_bytes + size > limits.batch_bytes) {
        free(m);
        return fault_set(f, FAULT_TOO_LARGE,
                         "one transaction's timers are larger than the limit of %zu bytes",
                         limits.batch_bytes);
    }
    t->timer_bytes += size;
    // The extra millisecond makes up for the clock's rounding down.
    int64_t due_ms = clock_steady_ms() + delay_ms + (delay_ms > 0);
    ARRAY_PUSH(t->timers, (timer_change){{memory_text(key), key.len}, m, due_ms});
    return true;
}

bool flow_forget_once(transaction *t, bytes identity, bytes key, fault *f) {
    return flow_store_of(t)->forget_once(t, identity, key, f);
}

bool flow_read_steps(transaction *t, flow_step_visitor *visit, void *user, fault *f) {
    return flow_store_of(t)->read_steps(t, visit, user, f);
}

bool flow_store_step(transaction *t, bytes name, bytes result, fault *f) {
    return flow_store_of(t)->store_step(t, name, result, f);
}

bool flow_read_own_steps(transaction *t, flow_step_visitor *visit, void *user, fault *f) {
    return steps_read(t->broker, t->delivery, visit, user, f);
}

bool flow_store_own_step(transaction *t, bytes name, bytes result, fault *f) {
    return steps_store(t->broker, t->delivery, name, result, f);
}

static bool handles_timer(const transaction *t) {
    for (const delivery *d = t->delivery; d; d = d->companion)
        if (message_has(d->message, FIELD_TIMER_KEY))
            return true;
    return false;
}

bool flow_write(transaction *t, fault *f) {
    if ((!t->timers.count && !handles_timer(t)) || t->in_statement || t->ruin.code)
        return true;
    return flow_store_of(t)->write_timers(t, f);
}

void flow_discard(transaction *t) {
    for (size_t i = 0; i < t->timers.count; i++) {
        free((char *)t->timers.items[i].key.ptr);
        free(t->timers.items[i].message);
    }
    t->timers.count = t->timer_bytes = 0;
}
