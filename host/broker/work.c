#include "broker/work.h"

#include "broker/agenda.h"
#include "broker/commit/commit.h"
#include "broker/delivery/batch.h"
#include "broker/delivery/flight.h"
#include "broker/delivery/route.h"
#include "broker/health.h"
#include "store/reader.h"

static flight *flight_of(const delivery *d) {
    return d ? FLIGHT_OF(d) : NULL;
}

bool work_is_fresh(const delivery *d, fault *f) {
    return !d || !batch_is_stale(flight_of(d)) ||
           fault_set(f, FAULT_UNAVAILABLE, "work that came before this message was rolled back");
}

static bool admit(broker *b, work *w, fault *f) {
    consignment c = {w->sends, w->send_count, NULL};
    bool looked_up = route_look_up(b, &c, NO_BYTES, f);
    w->keys = c.keys;
    if (!looked_up || !work_is_fresh(w->delivery, f))
        return false;
    if (!c.count)
        return true;
    return w->delivery ? route_admit_sends(flight_of(w->delivery)->consumer, &c, f)
                       : route_admit(b, &c, ROOM_RESERVE, f);
}

bool work_admit(broker *b, work *w, fault *f) {
    if (!w->send_count)
        return w->admitted = work_is_fresh(w->delivery, f);
    broker_lock(b);
    w->admitted = admit(b, w, f);
    broker_unlock(b);
    return w->admitted;
}

bool work_keep(broker *b, work *w, fault *f) {
    flight *ending = w->acknowledged ? flight_of(w->delivery) : NULL;
    broker_lock(b);
    bool kept = w->admitted || admit(b, w, f);
    consignment c = {w->sends, w->send_count, w->keys};
    for (size_t i = 0; kept && i < c.count; i++) {
        const dedup_key *key = route_key(&c, i);
        flight_output(b, (output){w->sends[i], ending, key != NULL, key ? *key : DEDUP_NO_KEY});
    }
    if (kept && ending) {
        ending->wrote = w->wrote;
        if (ending->batch)
            batch_settle(ending, &(verdict){.outcome = OUTCOME_ACKNOWLEDGED});
        else
            flight_finish(ending, FATE_ACKNOWLEDGE);
    }
    broker_unlock(b);
    return kept;
}

void work_free(work *w) {
    free(w->keys);
}

outcome work_settle(broker *b, delivery *d, const verdict *v, fault *f) {
    broker_lock(b);
    work_is_fresh(d, f);
    outcome result = batch_settle(flight_of(d), v);
    broker_unlock(b);
    return result;
}

bool work_commit(broker *b, delivery *d, fault *f) {
    bool committed = commit_now(b, f);
    if (committed && d)
        flight_of(d)->follows = false;
    return committed;
}

void work_note_open_transaction(broker *b) {
    broker_lock(b);
    agenda_note(b);
    broker_unlock(b);
}

void work_undo_lost(broker *b, delivery *culprit) {
    broker_lock(b);
    flight_undo_lost(b, flight_of(culprit));
    broker_unlock(b);
}

bool work_await_durable(broker *b, delivery *d, fault *f) {
    flight *fl = flight_of(d);
    broker_lock(b);
    bool at_risk = fl->follows;
    for (const delivery *each = d; each; each = each->companion)
        at_risk |= flight_of(each)->claim->storage != CLAIM_STORED;
    broker_unlock(b);
    if (!at_risk)
        return true;
    commit_catch_up(b);
    bool durable = work_is_fresh(d, f);
    if (durable)
        fl->follows = false;
    store_release(b->store);
    return durable;
}

bool work_await_all_durable(broker *b, delivery *const *list, size_t count, fault *f) {
    bool at_risk = false, durable = true;
    broker_lock(b);
    for (size_t i = 0; i < count; i++) {
        at_risk |= flight_of(list[i])->follows;
        for (const delivery *d = list[i]; d; d = d->companion)
            at_risk |= flight_of(d)->claim->storage != CLAIM_STORED &&
                       !message_has(d->message, FIELD_SOURCE);
    }
    broker_unlock(b);
    if (!at_risk)
        return true;
    commit_catch_up(b);
    for (size_t i = 0; i < count && (durable = work_is_fresh(list[i], f)); i++)
        flight_of(list[i])->follows = false;
    store_release(b->store);
    return durable;
}

int64_t work_dedup_window_ms(const broker *b) {
    return b->dedup_window_ms;
}

bool work_disk_low(const broker *b) {
    return health_disk_low(b);
}

bool work_disk_lately_full(const broker *b) {
    return health_lately_full(b);
}

int64_t work_committed_file_bytes(broker *b) {
    return reader_file_bytes(b->reader);
}
