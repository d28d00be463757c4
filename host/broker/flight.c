#include "broker/flight.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/utf8.h"
#include "broker/census.h"
#include "broker/pending.h"
#include "broker/queue.h"
#include "broker/run.h"
#include "broker/view.h"
#include "message/dead_letter.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>

#define SPARE_FLIGHTS_MAX 4096
#define ERROR_BYTES 512
#define JITTER 0.2
#define DELAY_MAX_MS (INT64_C(1) << 60)

static int64_t place_of(const flight *fl) {
    return PLACE(fl->run->key, fl->slot);
}

flight *flight_begin(run *r, unsigned slot, consumer *c) {
    queue *q = r->queue;
    broker *b = q->broker;
    flight *fl = b->spare_flights;
    if (fl) {
        b->spare_flights = fl->next;
        b->spare_flight_count--;
    } else {
        fl = memory_alloc(sizeof *fl);
    }
    memset(fl, 0, offsetof(flight, by_group));
    const message *m = r->segment->messages[slot];
    fl->delivery =
        (delivery){m, run_attempts(r, slot) + 1, q->id, .scan = segment_scan_of(r->segment, slot)};
    fl->run = r;
    fl->slot = slot;
    fl->consumer = c;
    fl->group = group_hash(m);
    fl->undo_count = b->undo_count;
    r->pins++;
    r->taken |= BIT(slot);
    q->in_flight++;
    if (fl->group)
        view_unpark(q, fl->group, place_of(fl));
    if (c) {
        fl->holder = c->holder;
        fl->follows = (fl->group || fl->holder) && !c->view->remote;
        fl->busy = fl->group;
        if (fl->busy)
            HASH_ADD(by_group, q->busy_groups, group, sizeof fl->group, fl);
    }
    return fl;
}

bool flight_stale(const flight *fl) {
    return fl->run->state == RUN_VOID ||
           (fl->follows && fl->undo_count != fl->run->queue->broker->undo_count);
}

bool flight_claim_identity(flight *fl, const dedup_entry *identity) {
    queue *q = fl->run->queue;
    flight *other;
    HASH_FIND(by_identity, q->active_identities, identity->hash, sizeof identity->hash, other);
    fl->active = !other;
    if (fl->active)
        HASH_ADD_KEYPTR(by_identity, q->active_identities, identity->hash, sizeof identity->hash,
                        fl);
    return fl->active;
}

bool flight_lent(const queue *q, const message *m, feed_source *source) {
    bytes field = message_field(m, FIELD_SOURCE);
    if (!q->feed || field.len != sizeof *source)
        return false;
    memcpy(source, field.ptr, sizeof *source);
    return source->lender == q->feed->lender;
}

// The consumer is done with it, so its group's next message may go.
static void land(flight *fl) {
    queue *q = fl->run->queue;
    q->in_flight--;
    if (fl->delivery.decoded && fl->run->segment->blob)
        fl->consumer->view->decoded++;
    else if (fl->delivery.decoded && !q->feed)
        prescan_note_decoded(&q->broker->gauge);
    fl->consumer = NULL;
    if (fl->busy)
        HASH_DELETE(by_group, q->busy_groups, fl);
    if (fl->group)
        view_advance_group(q, fl->group);
}

static void end(flight *fl) {
    run *r = fl->run;
    queue *q = r->queue;
    broker *b = q->broker;
    if (fl->active)
        HASH_DELETE(by_identity, q->active_identities, fl);
    if (fl->returning && --q->holdups == 0)
        view_wake(q);
    r->taken &= ~BIT(fl->slot);
    if (r->present & ~r->waiting & BIT(fl->slot))
        view_offer(q, r->key, BIT(fl->slot));
    run_unpin(r);
    free(fl->error);
    if (b->spare_flight_count == SPARE_FLIGHTS_MAX) {
        free(fl);
        return;
    }
    fl->next = b->spare_flights;
    b->spare_flights = fl;
    b->spare_flight_count++;
}

void flight_finish(flight *fl, fate end) {
    queue *q = fl->run->queue;
    batch *open = &q->broker->open;
    land(fl);
    fl->fate = end;
    *(open->settled ? &open->last_settled->next : &open->settled) = fl;
    open->last_settled = fl;
    pending_queue(q);
}

void flight_output(broker *b, const flight *cause, message *m, bool copy) {
    ARRAY_PUSH(b->open.outputs, (output){m, cause, copy});
    pending_note(b);
}

static void bury(flight *fl, const dead_letter *letter, fate end) {
    queue *q = fl->run->queue;
    const message *m = fl->delivery.message;
    // A retry would pass off a body that could not be read as an empty one.
    feed_source source;
    bool unread = m->body_type == BODY_NONE && flight_lent(q, m, &source) && source.defective;
    bytes origin = unread ? BYTES("") : queue_name(q);
    flight_output(q->broker, fl, dead_letter_make(&q->broker->draft, origin, m, letter), true);
    flight_finish(fl, end);
}

void flight_expire(flight *fl) {
    queue *q = fl->run->queue;
    const queue *destination =
        q->topic ? queue_find(q->broker, message_field(fl->delivery.message, FIELD_DESTINATION))
                 : q;
    if (destination && destination->expiry_queue)
        bury(fl, &(dead_letter){destination->expiry_queue, .reason = BYTES("expired")},
             FATE_EXPIRE);
    else
        flight_finish(fl, FATE_EXPIRE);
}

void flight_set_aside_damaged(run *r) {
    uint64_t slots = r->segment->damaged & r->present & ~r->taken;
    if (!slots)
        return;
    queue *q = r->queue;
    char reason[DESTINATION_SIZE + 64];
    snprintf(reason, sizeof reason, "damaged on disk while it waited in %s", q->name);
    log_error("%s: %d damaged message(s) in segment %" PRId64 " go to " DAMAGED_QUEUE, q->name,
              __builtin_popcountll(slots), r->segment->id);
    // With no origin it cannot be retried.
    dead_letter letter = {DAMAGED_QUEUE, .reason = bytes_of(reason)};
    for (; slots; slots &= slots - 1) {
        flight *fl = flight_begin(r, FIRST_SLOT(slots), NULL);
        flight_output(q->broker, fl,
                      dead_letter_make(&q->broker->draft, BYTES(""), fl->delivery.message, &letter),
                      true);
        flight_finish(fl, FATE_DAMAGED);
    }
}

static int64_t back_off_ms(broker *b, const retry_policy *policy, unsigned attempts) {
    b->random = b->random * UINT64_C(6364136223846793005) + 1;
    double spread = (double)(b->random >> 11) * 0x1p-52 - 1; // from -1 to 1
    double longest_ms = fmin((double)policy->max_delay_ms, (double)DELAY_MAX_MS);
    double delay_ms =
        (double)policy->delay_ms * fmin(pow(policy->multiplier, attempts - 1), 0x1p60);
    // Jitter never brings a retry forward past redeliveryDelay, nor back past maxRedeliveryDelay.
    delay_ms = fmin(delay_ms, longest_ms) * (1 + JITTER * spread);
    return (int64_t)fmin(fmax(delay_ms, (double)policy->delay_ms), longest_ms);
}

static void retry(flight *fl, unsigned attempts, int64_t delay_ms, bytes error) {
    queue *q = fl->run->queue;
    fl->attempts = attempts;
    fl->returning = delay_ms <= 0;
    // The extra millisecond makes up for the clock's rounding down.
    if (!fl->returning)
        fl->due_ms = clock_steady_ms() + 1 + (delay_ms < DELAY_MAX_MS ? delay_ms : DELAY_MAX_MS);
    fl->error = memory_text(utf8_cut(error, ERROR_BYTES));
    q->holdups += fl->returning;
    view_hold(q, fl->group, fl->holder, place_of(fl));
    flight_finish(fl, FATE_RETRY);
    if (fl->returning)
        pending_hurry(q->broker);
}

outcome flight_settle(flight *fl, const verdict *v) {
    if (v->outcome == OUTCOME_RETURNED || flight_stale(fl)) {
        land(fl);
        end(fl);
        return OUTCOME_RETURNED;
    }
    const consumer *c = fl->consumer;
    unsigned count = fl->delivery.count;
    bytes reason = v->reason;
    if (v->outcome == OUTCOME_ACKNOWLEDGED) {
        flight_finish(fl, FATE_ACKNOWLEDGE);
    } else if (v->outcome == OUTCOME_SNOOZED) {
        retry(fl, count - 1, v->delay_ms, reason.len ? reason : BYTES("snoozed"));
    } else if (v->outcome == OUTCOME_REJECTED || count >= c->retry.max_deliveries) {
        bury(fl, &(dead_letter){c->dead_letter_queue, c->name, reason, v->trace}, FATE_DEAD_LETTER);
        return OUTCOME_REJECTED;
    } else {
        bool at_once = v->outcome == OUTCOME_DROPPED;
        retry(fl, count, at_once ? 0 : back_off_ms(c->broker, &c->retry, count), reason);
    }
    return v->outcome;
}

static void commit_retry(flight *fl) {
    run *r = fl->run;
    queue *q = r->queue;
    broker *b = q->broker;
    *run_note(r, fl->slot) = (retry_note){fl->attempts, fl->group, fl->holder};
    r->noted |= BIT(fl->slot);
    q->failed += fl->attempts == fl->delivery.count;
    queue_set_error(q, bytes_of(fl->error));
    if (fl->due_ms <= b->horizon_ms) {
        view_release(q, fl->group, fl->holder, place_of(fl));
        return;
    }
    r->waiting |= BIT(fl->slot);
    pending_deadline(b, TIMER_RETRY, fl->due_ms);
}

static void commit_finish(flight *fl) {
    run *r = fl->run;
    queue *q = r->queue;
    uint64_t bit = BIT(fl->slot);
    if (r->waiting & bit)
        view_release(q, r->notes[fl->slot].group, r->notes[fl->slot].holder, place_of(fl));
    if (q->census.unmatched)
        census_leave(r, fl->slot);
    r->present &= ~bit;
    r->waiting &= ~bit;
    r->finishing &= ~bit;
    r->noted &= ~bit;
    q->acknowledged += fl->fate == FATE_ACKNOWLEDGE;
    q->dead_lettered += fl->fate == FATE_DEAD_LETTER;
    q->duplicates += fl->fate == FATE_DUPLICATE;
    feed_source source;
    if (!q->feed || !flight_lent(q, fl->delivery.message, &source))
        return;
    bool refused = fl->fate == FATE_FORGET;
    if (refused && fl->delivery.count > 1 && q->feed->spent)
        q->feed->spent(q->feed->user, source.token, fl->delivery.count - 1);
    q->feed->done(q->feed->user, source.token, refused ? FEED_REFUSED : FEED_FINISHED);
}

void flight_committed(flight *fl) {
    if (fl->fate == FATE_RETRY)
        commit_retry(fl);
    else
        commit_finish(fl);
    end(fl);
}

void flight_undo(flight *fl) {
    fl->run->finishing = 0;
    if (fl->fate == FATE_RETRY)
        view_release(fl->run->queue, fl->group, fl->holder, place_of(fl));
    end(fl);
}

static bool lost(const flight *fl) {
    return fl && (fl->wrote || fl->follows);
}

static bool comes_before(const flight *earlier, const flight *fl) {
    return fl && earlier->run->queue == fl->run->queue &&
           ((fl->group && earlier->group == fl->group) ||
            (fl->holder && earlier->holder == fl->holder));
}

bool flight_undo_lost(broker *b, const flight *culprit) {
    batch *open = &b->open;
    bool any_wrote = false, preceded = false;
    for (const flight *fl = open->settled; fl && !any_wrote; fl = fl->next)
        any_wrote = fl->wrote;
    if (!any_wrote)
        return false;
    size_t kept = 0;
    for (size_t i = 0; i < open->outputs.count; i++) {
        if (lost(open->outputs.items[i].cause))
            free(open->outputs.items[i].message);
        else
            open->outputs.items[kept++] = open->outputs.items[i];
    }
    open->outputs.count = kept;
    // The undone work is committed as soon as it is redone, before anything can lose it again.
    b->careful_countdown = 1;
    b->undo_count++;
    for (flight **link = &open->settled, *fl; (fl = *link);) {
        if (lost(fl)) {
            preceded |= comes_before(fl, culprit);
            *link = fl->next;
            flight_undo(fl);
            b->careful_countdown++;
        } else {
            open->last_settled = fl;
            link = &fl->next;
        }
    }
    return preceded;
}
