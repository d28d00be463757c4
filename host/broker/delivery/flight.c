#include "broker/delivery/flight.h"

#include "base/log.h"
#include "base/utf8.h"
#include "broker/agenda.h"
#include "broker/delivery/cursor.h"
#include "broker/delivery/gate.h"
#include "broker/delivery/unmatched.h"
#include "broker/queues/catalog.h"
#include "broker/queues/packer.h"
#include "message/dead_letter.h"

#include <assert.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <sys/param.h>

#define SPARE_FLIGHTS_MAX 4096
#define REMOTE_PINNED_BYTES ((size_t)4 << 20)
#define ERROR_BYTES 512
#define JITTER 0.2
#define DELAY_MAX_MS (INT64_C(1) << 60)
// When a retry with no delay is due. A time of 0 would mark the message: see claim_redelivered.
#define LONG_AGO_MS 1

typedef struct flights {
    settlements settled;
    uint64_t undo_count;
    size_t careful_countdown; // takes until the one that is handled alone
    flight *spare;
    size_t spare_count;
    size_t remote_pinned_bytes; // of the segments that remote consumers hold whole
    draft draft;
    uint64_t random;
} flights;

flights *flights_open(void) {
    flights *all = NEW(flights);
    all->random = (uint64_t)clock_monotonic_ns();
    return all;
}

void flights_close(flights *all) {
    for (flight *fl = all->spare, *next; fl; fl = next) {
        next = fl->next;
        free(fl);
    }
    free(all->settled.outputs.items);
    draft_free(&all->draft);
    free(all);
}

static int64_t place_of(const flight *fl) {
    return PLACE(fl->claim->key, fl->slot);
}

static flight *new_flight(flights *all) {
    flight *fl = all->spare;
    if (fl) {
        all->spare = fl->next;
        all->spare_count--;
        memory_prefetch(all->spare, offsetof(flight, by_group)); // a commit may have evicted it
    } else {
        fl = memory_alloc(sizeof *fl);
    }
    return memset(fl, 0, offsetof(flight, by_group));
}

static void free_flight(flights *all, flight *fl) {
    free(fl->error);
    free(fl->letter);
    if (all->spare_count == SPARE_FLIGHTS_MAX) {
        free(fl);
        return;
    }
    fl->next = all->spare;
    all->spare = fl;
    all->spare_count++;
}

static void join_group(outlet *o, flight *fl) {
    flight *first;
    HASH_FIND(by_group, o->busy_groups, &fl->group, sizeof fl->group, first);
    if (!first)
        HASH_ADD(by_group, o->busy_groups, group, sizeof fl->group, fl);
    DL_APPEND2(first, fl, ahead, behind);
}

static void leave_group(outlet *o, flight *fl) {
    flight *first;
    HASH_FIND(by_group, o->busy_groups, &fl->group, sizeof fl->group, first);
    assert(first);
    bool was_first = first == fl;
    DL_DELETE2(first, fl, ahead, behind);
    if (was_first)
        HASH_DELETE(by_group, o->busy_groups, fl);
    if (was_first && first)
        HASH_ADD(by_group, o->busy_groups, group, sizeof first->group, first);
}

// A remote consumer may keep any number of messages, for as long as it likes. Past a bound on the
// segments that are held so, it gets copies.
static bool pin_for_remote(flights *all, claim *c) {
    if (!c->remote_pins && all->remote_pinned_bytes + c->segment->size > REMOTE_PINNED_BYTES)
        return false;
    if (!c->remote_pins++)
        all->remote_pinned_bytes += c->remote_bytes = c->segment->size;
    return true;
}

flight *flight_begin(claim *c, unsigned slot, consumer *by) {
    queue *q = c->queue;
    outlet *o = outlet_of(q);
    flight *fl = new_flight(q->broker->flights);
    const message *m = c->segment->messages[slot];
    fl->delivery = (delivery){m, claim_attempts(c, slot) + 1, .queue = q->id, .position = c->key,
                              .redelivered = claim_redelivered(c, slot)};
    bool holds_more = by && by->copies && c->storage == CLAIM_STORED && c->segment->size > m->size;
    fl->pins_remotely = holds_more && by->cursor->remote && pin_for_remote(q->broker->flights, c);
    if (holds_more && !fl->pins_remotely) {
        fl->delivery.message = fl->copy = claim_pin_copy(c, slot);
    } else {
        fl->delivery.prepared = segment_prepared(c->segment, slot);
        claim_pin(c);
    }
    claim_move(c, BIT(slot), claim_state(c, slot), STATE_IN_FLIGHT);
    fl->claim = c;
    fl->slot = slot;
    fl->consumer = by;
    fl->group = group_hash(m);
    fl->undo_count = q->broker->flights->undo_count;
    o->in_flight++;
    cursor_forget_message(q, m, fl->group, place_of(fl));
    if (by) {
        fl->holder = by->holder;
        fl->follows = (fl->group || fl->holder) && !by->cursor->remote;
        fl->busy = fl->group;
        if (fl->busy)
            join_group(o, fl);
    }
    return fl;
}

bool flight_stale(const flight *fl) {
    return fl->claim->storage == CLAIM_VOID ||
           (fl->follows && fl->undo_count != fl->claim->queue->broker->flights->undo_count);
}

void flight_follow_afresh(flight *fl) {
    fl->follows = fl->group || fl->holder;
    fl->undo_count = fl->claim->queue->broker->flights->undo_count;
}

bool flight_claim_identity(flight *fl, const dedup_key *identity) {
    outlet *o = fl->claim->queue->outlet;
    const uint32_t *hash = identity->entry.hash;
    flight *other;
    HASH_FIND(by_identity, o->active_identities, hash, sizeof identity->entry.hash, other);
    fl->active = !other;
    if (fl->active)
        HASH_ADD_KEYPTR(by_identity, o->active_identities, hash, sizeof identity->entry.hash, fl);
    return fl->active;
}

lender *flight_lent(const queue *q, const message *m, loan_source *source) {
    if (!q->outlet || !q->outlet->lenders)
        return NULL;
    bytes field = message_field(m, FIELD_SOURCE);
    if (field.len != sizeof *source)
        return NULL;
    memcpy(source, field.ptr, sizeof *source);
    lender *l = q->outlet->lenders;
    while (l && l->id != source->lender)
        l = l->next;
    return l;
}

// The consumer is done with it, so its group's next message may go.
static void land(flight *fl, call_result result) {
    queue *q = fl->claim->queue;
    if (fl->ticket.entered)
        gate_leave(fl, result);
    q->outlet->in_flight--;
    if (fl->delivery.decoded && (fl->copy || fl->claim->segment->blob))
        fl->consumer->cursor->decoded++;
    else if (fl->delivery.decoded && !q->outlet->lenders)
        prepared_note_decoded(packer_gauge(q->broker));
    fl->consumer = NULL;
    if (fl->busy)
        leave_group(q->outlet, fl);
    if (fl->group)
        cursor_advance_group(q, fl->group);
}

static void end(flight *fl, message_state from, message_state to) {
    claim *c = fl->claim;
    queue *q = c->queue;
    if (fl->active)
        HASH_DELETE(by_identity, q->outlet->active_identities, fl);
    if (fl->returning && --q->outlet->holdups == 0)
        cursor_wake(q);
    claim_move(c, BIT(fl->slot), from, to);
    if (to == STATE_WAITING)
        cursor_offer(q, c->key, BIT(fl->slot));
    if (fl->pins_remotely && !--c->remote_pins)
        q->broker->flights->remote_pinned_bytes -= c->remote_bytes;
    if (fl->copy)
        claim_unpin_copy(c, fl->copy);
    else
        claim_unpin(c);
    free_flight(q->broker->flights, fl);
}

static void put_back(flight *fl) {
    end(fl, claim_state(fl->claim, fl->slot), claim_resting_state(fl->claim, fl->slot));
}

void flight_finish(flight *fl, fate end) {
    queue *q = fl->claim->queue;
    settlements *settled = &q->broker->flights->settled;
    land(fl, end == FATE_ACKNOWLEDGE ? CALL_SUCCEEDED : CALL_UNDECIDED);
    claim_move(fl->claim, BIT(fl->slot), STATE_IN_FLIGHT, STATE_SETTLED);
    fl->fate = end;
    *(settled->first ? &settled->last->next : &settled->first) = fl;
    settled->last = fl;
    catalog_touch(q);
}

void flight_output(broker *b, output out) {
    ARRAY_PUSH(b->flights->settled.outputs, out);
    agenda_note(b);
}

void flight_take_settled(broker *b, settlements *empty) {
    settlements taken = b->flights->settled;
    b->flights->settled = *empty;
    *empty = taken;
}

static void bury(flight *fl, const dead_letter *letter, fate end) {
    queue *q = fl->claim->queue;
    const message *m = fl->delivery.message;
    // A retry would pass off a body that could not be read as a sound one.
    loan_source source;
    const lender *l = flight_lent(q, m, &source);
    bool unread = end == FATE_DAMAGED || (m->body_type == BODY_NONE && l && source.defective);
    message *dead =
        dead_letter_make(&q->broker->flights->draft, unread ? BYTES("") : queue_name(q), m, letter);
    if (l && l->dead) {
        fl->letter = dead;
        cursor_hold(q, fl->group, fl->holder, place_of(fl));
    } else {
        flight_output(q->broker, (output){.message = dead, .cause = fl});
    }
    flight_finish(fl, end);
}

// The destination whose policy applies to the message, or NULL.
static const queue *policy_of(queue *q, const message *m) {
    if (!q->topic && q->kind != DESTINATION_INBOUND)
        return q;
    char scratch[DESTINATION_SIZE];
    bytes name;
    return destination_parse(message_field(m, FIELD_DESTINATION), false, scratch, &name,
                             &(fault){0})
               ? catalog_find(q->broker, name)
               : NULL;
}

void flight_expire(flight *fl) {
    const queue *destination = policy_of(fl->claim->queue, fl->delivery.message);
    if (destination && destination->expiry_queue)
        bury(fl, &(dead_letter){destination->expiry_queue, .reason = BYTES("expired")},
             FATE_EXPIRE);
    else
        flight_finish(fl, FATE_EXPIRE);
}

void flight_set_aside_damaged(claim *c) {
    uint64_t slots = c->due_ms ? 0 : c->segment->damaged & claim_untaken(c);
    if (!slots)
        return;
    queue *q = c->queue;
    char reason[DESTINATION_SIZE + 64];
    snprintf(reason, sizeof reason, "damaged on disk while it waited in %s", q->name);
    log_error("%s: %d damaged message(s) in segment %" PRId64 " go to " DAMAGED_QUEUE, q->name,
              __builtin_popcountll(slots), c->segment_id);
    for (; slots; slots &= slots - 1)
        bury(flight_begin(c, FIRST_SLOT(slots), NULL),
             &(dead_letter){DAMAGED_QUEUE, .reason = bytes_of(reason)}, FATE_DAMAGED);
}

static int64_t back_off_ms(flights *all, const retry_policy *policy, unsigned attempts) {
    all->random = all->random * UINT64_C(6364136223846793005) + 1;
    double spread = (double)(all->random >> 11) * 0x1p-52 - 1; // from -1 to 1
    double longest_ms = fmin((double)policy->max_delay_ms, (double)DELAY_MAX_MS);
    double delay_ms =
        (double)policy->delay_ms * fmin(pow(policy->multiplier, attempts - 1), 0x1p60);
    // Jitter never brings a retry forward past redeliveryDelay, nor back past maxRedeliveryDelay.
    delay_ms = fmin(delay_ms, longest_ms) * (1 + JITTER * spread);
    return (int64_t)fmin(fmax(delay_ms, (double)policy->delay_ms), longest_ms);
}

static int64_t due_after(int64_t delay_ms) {
    // The extra millisecond makes up for the clock's rounding down.
    return delay_ms > 0 ? clock_steady_ms() + 1 + MIN(delay_ms, DELAY_MAX_MS) : LONG_AGO_MS;
}

static void return_at_once(flight *fl) {
    queue *q = fl->claim->queue;
    fl->returning = true;
    q->outlet->holdups++;
    agenda_hurry(q->broker);
}

static void retry(flight *fl, unsigned attempts, int64_t due_ms, bytes error) {
    fl->attempts = attempts;
    fl->due_ms = due_ms;
    fl->error = memory_text(utf8_cut(error, ERROR_BYTES));
    cursor_hold(fl->claim->queue, fl->group, fl->holder, place_of(fl));
    flight_finish(fl, FATE_RETRY);
    if (due_ms <= LONG_AGO_MS)
        return_at_once(fl);
}

static outcome fail(flight *fl, const verdict *v) {
    const consumer *c = fl->consumer;
    unsigned count = fl->delivery.count;
    bool failed = v->outcome == OUTCOME_FAILED;
    int64_t excuse_ms = failed && c->gate ? gate_excuse_ms(c) : 0;
    if (failed && fl->ticket.entered)
        gate_leave(fl, CALL_FAILED);
    if (excuse_ms) {
        retry(fl, count - 1, due_after(excuse_ms), v->reason);
    } else if (v->outcome == OUTCOME_REJECTED || count >= c->retry.max_deliveries) {
        bury(fl, &(dead_letter){c->dead_letter_queue, c->name, v->reason, v->trace},
             FATE_DEAD_LETTER);
        return OUTCOME_REJECTED;
    } else {
        int64_t delay_ms = failed ? back_off_ms(c->broker->flights, &c->retry, count) : 0;
        int64_t longest_ms = c->gate ? gate_longest_retry_ms(c, count) : INT64_MAX;
        retry(fl, count, due_after(MIN(delay_ms, longest_ms)), v->reason);
    }
    return v->outcome;
}

outcome flight_settle(flight *fl, const verdict *v) {
    int64_t snoozed_until_ms = v->outcome == OUTCOME_SNOOZED ? due_after(v->delay_ms) : 0;
    if (v->backs_off && snoozed_until_ms > LONG_AGO_MS)
        gate_back_off(fl->consumer, fl->ticket.key, snoozed_until_ms);
    if (v->outcome == OUTCOME_RETURNED && v->seen && !fl->delivery.redelivered &&
        !flight_stale(fl)) {
        retry(fl, 0, 0, v->reason);
    } else if (v->outcome == OUTCOME_RETURNED || flight_stale(fl)) {
        land(fl, CALL_UNDECIDED);
        put_back(fl);
        return OUTCOME_RETURNED;
    } else if (v->outcome == OUTCOME_ACKNOWLEDGED) {
        flight_finish(fl, FATE_ACKNOWLEDGE);
    } else if (v->outcome == OUTCOME_SNOOZED) {
        retry(fl, fl->delivery.count - 1, snoozed_until_ms,
              v->reason.len ? v->reason : BYTES(SNOOZE_REASON));
    } else {
        return fail(fl, v);
    }
    return v->outcome;
}

bool flight_is_snooze(bytes error) {
    return bytes_equal(error, BYTES(SNOOZE_REASON)) || bytes_equal(error, BYTES(BACK_OFF_REASON));
}

void flight_hasten(claim *c, unsigned slot, bytes error) {
    flight *fl = flight_begin(c, slot, NULL);
    fl->holder = c->notes[slot].holder;
    retry(fl, c->notes[slot].attempts, LONG_AGO_MS, error);
}

size_t flight_hasten_settled(broker *b, int64_t queue, bool snoozes) {
    size_t count = 0;
    for (flight *fl = b->flights->settled.first; fl; fl = fl->next) {
        if (fl->fate != FATE_RETRY || fl->returning || fl->claim->queue->id != queue ||
            (!snoozes && flight_is_snooze(bytes_of(fl->error))))
            continue;
        fl->due_ms = LONG_AGO_MS;
        return_at_once(fl);
        count++;
    }
    return count;
}

static void commit_retry(flight *fl) {
    claim *c = fl->claim;
    queue *q = c->queue;
    claim_set_note(c, fl->slot, (retry_note){fl->attempts, fl->due_ms, fl->group, fl->holder});
    if (fl->attempts == fl->delivery.count) {
        q->tally.failed++;
        q->last_failed = PLACE(c->key, fl->slot);
    }
    loan_source source;
    const lender *l = flight_lent(q, fl->delivery.message, &source);
    if (l && l->retrying)
        l->retrying(l->user, source.token, fl->attempts);
    if (claim_resting_state(c, fl->slot) == STATE_RETRYING)
        agenda_due_by(q->broker, TIMER_RETRY, fl->due_ms);
    else
        cursor_release(q, fl->group, fl->holder, place_of(fl));
    put_back(fl);
}

// Until its letter is stored the message may come again, so those that follow it wait.
static void await_letter(flight *fl, lender *l, uint64_t token) {
    cursor_hold(fl->claim->queue, fl->group, fl->holder, place_of(fl));
    if (fl->group || fl->holder)
        ARRAY_PUSH(l->awaited, (awaited_letter){token, fl->group, fl->holder, place_of(fl)});
}

static void tell_lender(flight *fl, lender *l, const loan_source *source) {
    if (fl->letter) {
        await_letter(fl, l, source->token);
        l->dead(l->user, source->token, fl->letter);
        fl->letter = NULL;
        return;
    }
    bool refused = fl->fate == FATE_FORGET;
    if (refused && fl->delivery.count > 1 && l->spent)
        l->spent(l->user, source->token, fl->delivery.count - 1);
    l->done(l->user, source->token, refused ? LOAN_REFUSED : LOAN_FINISHED);
}

static void commit_finish(flight *fl) {
    claim *c = fl->claim;
    queue *q = c->queue;
    if (claim_resting_state(c, fl->slot) == STATE_RETRYING)
        cursor_release(q, c->notes[fl->slot].group, c->notes[fl->slot].holder, place_of(fl));
    unmatched_leave(c, fl->slot, fl->delivery.message);
    c->noted &= ~BIT(fl->slot);
    q->tally.acknowledged += fl->fate == FATE_ACKNOWLEDGE;
    q->tally.dead_lettered += fl->fate == FATE_DEAD_LETTER;
    q->tally.duplicates += fl->fate == FATE_DUPLICATE;
    loan_source source;
    lender *l = flight_lent(q, fl->delivery.message, &source);
    if (l)
        tell_lender(fl, l, &source);
    else if (fl->letter)
        cursor_release(q, fl->group, fl->holder, place_of(fl));
    end(fl, STATE_FINISHING, STATE_ABSENT);
}

void flight_committed(flight *fl) {
    fl->claim->changed = true;
    if (fl->fate == FATE_RETRY)
        commit_retry(fl);
    else
        commit_finish(fl);
}

void flight_undo(flight *fl) {
    if (fl->group)
        cursor_end_deferrals(fl->claim->queue);
    if ((fl->fate == FATE_RETRY || fl->letter) &&
        claim_resting_state(fl->claim, fl->slot) != STATE_RETRYING)
        cursor_release(fl->claim->queue, fl->group, fl->holder, place_of(fl));
    put_back(fl);
}

void flight_note_undoing(broker *b) {
    b->flights->undo_count++;
}

bool flight_next_is_alone(broker *b) {
    return b->flights->careful_countdown && --b->flights->careful_countdown == 0;
}

static bool lost(const flight *fl) {
    return fl && (fl->wrote || fl->follows);
}

// Before any message of the call that `first` begins, which may be NULL.
static bool comes_before(const flight *earlier, const flight *first) {
    for (const delivery *d = first ? &first->delivery : NULL; d; d = d->companion) {
        const flight *fl = FLIGHT_OF(d);
        if (earlier->claim->queue == fl->claim->queue &&
            ((fl->group && earlier->group == fl->group) ||
             (fl->holder && earlier->holder == fl->holder)))
            return true;
    }
    return false;
}

static void drop_lost_outputs(settlements *settled) {
    size_t kept = 0;
    for (size_t i = 0; i < settled->outputs.count; i++) {
        if (lost(settled->outputs.items[i].cause))
            free(settled->outputs.items[i].message);
        else
            settled->outputs.items[kept++] = settled->outputs.items[i];
    }
    settled->outputs.count = kept;
}

void flight_undo_lost(broker *b, flight *culprit) {
    flights *all = b->flights;
    bool any_wrote = false, preceded = false;
    for (const flight *fl = all->settled.first; fl && !any_wrote; fl = fl->next)
        any_wrote = fl->wrote;
    if (any_wrote) {
        drop_lost_outputs(&all->settled);
        // The undone work is committed as soon as it is redone, before anything can lose it again.
        all->careful_countdown = 1;
        all->undo_count++;
    }
    for (flight **link = &all->settled.first, *fl; any_wrote && (fl = *link);) {
        if (lost(fl)) {
            preceded |= comes_before(fl, culprit);
            *link = fl->next;
            flight_undo(fl);
            all->careful_countdown++;
        } else {
            all->settled.last = fl;
            link = &fl->next;
        }
    }
    // The pieces of a batch that is split must not undo each other for ever.
    for (delivery *d = culprit ? &culprit->delivery : NULL; d; d = d->companion)
        d->alone = true;
    if (culprit && !preceded)
        culprit->undo_count = all->undo_count;
}
