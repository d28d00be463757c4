#include "transaction/sqlite/timers.h"

#include "broker/delivery/keyed_timers.h"
#include "transaction/transaction.h"

bool timers_claim(transaction *t, bool *withdrawn, fault *f) {
    *withdrawn = false;
    for (const delivery *d = t->delivery; d && !*withdrawn; d = d->companion)
        if (message_has(d->message, FIELD_TIMER_KEY) &&
            !timer_table_claim(store_timers(store_of(t)), keyed_timers_spot(d), withdrawn, f))
            return false;
    return true;
}

static bool explain_failure(transaction *t, fault *f) {
    transaction_assess(t, HOSTS_STATEMENT, f);
    if (t->ruin.code && footprint_write_failed(&t->session->footprint)) {
        footprint_blame(&t->session->footprint, &t->ruin);
        *f = t->ruin;
    }
    return false;
}

bool timers_write(transaction *t, fault *f) {
    if (!transaction_write(t, f))
        return false;
    database_session *d = t->session;
    d->withdrawals.count = 0;
    if (store_lost(store_of(t)))
        return true; // and it will not be kept
    for (size_t i = 0; i < t->timers.count; i++) {
        const timer_change *change = &t->timers.items[i];
        timer_spot fired;
        if (!timer_table_set(store_timers(store_of(t)), change->key, change->message,
                             change->due_ms, &fired, f))
            return explain_failure(t, f);
        if (fired.segment)
            ARRAY_PUSH(d->withdrawals, (withdrawal){fired, change->key});
    }
    return true;
}

void timers_announce(transaction *t) {
    if (!t->timers.count)
        return;
    for (size_t i = 0; i < t->timers.count; i++)
        if (t->timers.items[i].message)
            keyed_timers_note_due(t->broker, t->timers.items[i].due_ms);
    for (size_t i = 0; i < t->session->withdrawals.count; i++) {
        const withdrawal *w = &t->session->withdrawals.items[i];
        keyed_timers_recall(t->broker, w->spot, w->key);
    }
}
