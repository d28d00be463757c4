#include "broker/delivery/consumer.h"

#include "base/clock.h"
#include "broker/delivery/batch.h"
#include "broker/delivery/cursor.h"
#include "broker/delivery/flight.h"
#include "broker/delivery/gate.h"
#include "broker/delivery/gate_keys.h"
#include "broker/delivery/gates.h"
#include "broker/delivery/keyed_timers.h"
#include "broker/delivery/route.h"
#include "broker/health.h"
#include "broker/queues/catalog.h"
#include "broker/queues/repeats.h"

#include <inttypes.h>

// How many messages one call may pass over while it has the broker locked.
#define SEARCH_BUDGET 512
#define GATHER_BUDGET 16384
#define TWIN_DELAY_MS 100
#define HOLDER_SEED 1
#define NOTHING "FALSE" // a selector

// Only a consumer that is being replaced, or one that shares, may be on a subscription already.
static bool may_join(const queue *q, const consumer_options *o, const char *selector, fault *f) {
    bool replacing = o->replaces && o->replaces->cursor->queue == q;
    bool same = bytes_equal(bytes_of(q->topic), bytes_of(o->destination)) &&
                bytes_equal(bytes_of(q->selector_text), bytes_of(selector));
    if (q->ephemeral == o->durable)
        return fault_set(f, FAULT_CONFLICT, "the subscription name '%s' is taken", o->subscription);
    for (const cursor *k = outlet_cursors(q); k; k = k->sibling) {
        for (const consumer *c = k->consumers; c; c = c->next) {
            if (c == o->replaces || c->retired)
                continue;
            if (!c->shared || !o->shared)
                return fault_set(f, FAULT_CONFLICT,
                                 "the subscription '%s' is in use by %s; both must set "
                                 "shareSubscriptions to share it",
                                 o->subscription, c->name);
            if (!same && !replacing)
                return fault_set(f, FAULT_CONFLICT,
                                 "the subscription '%s' is in use by %s with another topic or "
                                 "selector",
                                 o->subscription, c->name);
        }
    }
    return true;
}

static queue *find_subscription(broker *b, const consumer_options *o, const char *selector,
                                fault *f) {
    bool durable = o->durable && o->subscription;
    buffer name = {0};
    if (o->subscription)
        buffer_printf(&name, SUBSCRIPTION_PREFIX "%s%s", durable ? "" : "~", o->subscription);
    else
        buffer_printf(&name, SUBSCRIPTION_PREFIX "~~%" PRId64, catalog_last_id(b) + 1);
    queue *q = catalog_find(b, buffer_bytes(&name));
    if (!q) {
        q = catalog_ensure(b, buffer_bytes(&name));
        q->ephemeral = !durable;
    } else if (!may_join(q, o, selector, f)) {
        q = NULL;
    }
    buffer_free(&name);
    return q;
}

// Takes the compiled selector.
static cursor *open_cursor(broker *b, const consumer_options *o, const char *text,
                           selector *compiled, fault *f) {
    bytes name = bytes_of(o->destination);
    if (catalog_queue_count(b) >= QUEUES_MAX && o->remote && !catalog_find(b, name)) {
        fault_set(f, FAULT_TOO_LARGE, "cannot subscribe: the limit is %d queues", QUEUES_MAX);
        selector_free(compiled);
        return NULL;
    }
    if (destination_kind_of(name) != DESTINATION_TOPIC) {
        queue *q = catalog_ensure(b, name);
        q->ephemeral = q->kind == DESTINATION_TEMPORARY;
        return cursor_open(q, text, compiled, o->remote, o->limits.key);
    }
    queue *q = find_subscription(b, o, text, f);
    if (!q) {
        selector_free(compiled);
        return NULL;
    }
    catalog_subscribe(q, o->destination, text, compiled);
    return cursor_open(q, NULL, NULL, o->remote, o->limits.key);
}

int64_t consumer_holder(bytes name) {
    return name_hash(name, HOLDER_SEED);
}

consumer *consumer_attach(broker *b, const consumer_options *o, fault *f) {
    int64_t holder = o->holder ? o->holder : consumer_holder(bytes_of(o->name));
    const char *text =
        o->selector && o->selector[strspn(o->selector, " \t\r\n\f")] ? o->selector : NULL;
    selector *compiled = text ? selector_compile(bytes_of(text), f) : NULL;
    if (text && !compiled)
        return NULL;
    broker_lock(b);
    cursor *k = open_cursor(b, o, text, compiled, f);
    consumer *c = k ? NEW(consumer) : NULL;
    if (c) {
        *c = (consumer){.broker = b,
                        .cursor = k,
                        .name = memory_text(bytes_of(o->name)),
                        .dead_letter_queue = memory_text(bytes_of(o->dead_letter_queue)),
                        .retry = o->retry,
                        .holder = o->strict && !o->limits.key ? holder : 0,
                        .identity = holder,
                        .is_for_batch = batch_is_for,
                        .copies = o->remote || o->batch.wait_ms || o->batch.key,
                        .shared = o->shared,
                        .ready = o->ready,
                        .user = o->user};
        DL_PREPEND(k->consumers, c);
        bool strict = o->strict || o->limits.calls_per_key == 1;
        if (!o->remote)
            gates_attach(c, &o->limits, strict);
        if (o->batch.size)
            c->batcher = batcher_open(c, &o->batch, strict);
    }
    broker_unlock(b);
    return c;
}

bool consumer_retire(consumer *c) {
    broker_lock(c->broker);
    queue *q = c->cursor->queue;
    c->retired = true;
    c->cursor->armed -= c->armed;
    c->armed = false;
    bool others = false;
    for (const cursor *k = outlet_cursors(q); k && !others; k = k->sibling)
        for (const consumer *other = k->consumers; other && !others; other = other->next)
            others = !other->retired;
    if (!others && q->ephemeral && q->topic)
        catalog_subscribe(q, q->topic, NOTHING, selector_compile(BYTES(NOTHING), &(fault){0}));
    broker_unlock(c->broker);
    return others;
}

void consumer_detach(consumer *c) {
    broker *b = c->broker;
    broker_lock(b);
    cursor *k = c->cursor;
    queue *q = k->queue;
    if (c->batcher)
        batcher_close(c->batcher);
    k->armed -= c->armed;
    route_forget_consumer(c);
    gates_detach(c);
    DL_DELETE(k->consumers, c);
    if (!k->consumers)
        cursor_close(k);
    if (!outlet_cursors(q) && q->ephemeral)
        catalog_drop(q);
    broker_unlock(b);
    free(c->overflows.items);
    free(c->name);
    free(c->dead_letter_queue);
    free(c);
}

// Whether an earlier delivery of a lent message has been finished. It may let go of the lock.
static bool look_up_identity(flight *fl, dedup_key *identity, bool *finished) {
    broker *b = fl->claim->queue->broker;
    // Meanwhile no other call may take the turn that a gate has given to this one.
    cursor *gated = fl->consumer->gate ? fl->consumer->cursor : NULL;
    if (gated)
        gated->loading = true;
    bool read = repeats_look_up(b, identity, 1, &(fault){0});
    if (gated)
        cursor_end_loading(gated);
    if (!read || flight_stale(fl))
        return false;
    *finished = repeats_seen(b, identity, false);
    return true;
}

// Settles a lent message that must not reach the consumer, and returns whether it did.
static bool screen_lent(flight *fl) {
    const message *m = fl->delivery.message;
    dedup_key *identity =
        message_has(m, FIELD_IDENTITY) ? claim_identity(fl->claim, fl->slot) : NULL;
    loan_source source;
    bool finished = false;
    if (!flight_lent(fl->claim->queue, m, &source)) {
        flight_finish(fl, FATE_FORGET);
    } else if (identity && !flight_claim_identity(fl, identity)) {
        // An earlier loan's copy is still in flight, and may yet commit.
        flight_settle(fl, &(verdict){OUTCOME_SNOOZED, .delay_ms = TWIN_DELAY_MS});
    } else if (identity && !look_up_identity(fl, identity, &finished)) {
        flight_settle(fl, &(verdict){.outcome = OUTCOME_RETURNED});
    } else if (finished) {
        flight_finish(fl, FATE_DUPLICATE);
    } else if (source.defective) {
        value reason = message_property(m, BYTES("deadLetterReason"));
        flight_settle(fl,
                      &(verdict){OUTCOME_REJECTED,
                                 .reason = reason.type == VALUE_STRING ? reason.text : NO_BYTES});
    } else {
        if (!(fl->claim->noted & BIT(fl->slot)))
            fl->delivery.count += (unsigned)source.attempts;
        fl->delivery.redelivered |= fl->delivery.count > 1;
        return false;
    }
    return true;
}

static bool blocked(consumer *c) {
    queue *q = c->cursor->queue;
    return health_stalled_until_ns(c->broker) || q->outlet->holdups ||
           (c->overflows.count && route_awaited_room(c));
}

// NULL if the message is not for a consumer after all.
static flight *take_slot(consumer *c, claim *from, unsigned slot) {
    if (from->segment->damaged & BIT(slot)) {
        flight_set_aside_damaged(from);
        return NULL;
    }
    flight *fl = flight_begin(from, slot, c);
    const message *m = fl->delivery.message;
    if (c->gate)
        gate_issue_ticket(fl);
    if (message_has(m, FIELD_SOURCE) && screen_lent(fl))
        return NULL;
    if (!m->expiration_ms || message_expiry_ms(m) > clock_steady_ms())
        return fl;
    flight_expire(fl);
    return NULL;
}

static cursor_result step(consumer *c, uint64_t train, int *budget, claim **found, unsigned *slot) {
    cursor *k = c->cursor;
    bool fair = !c->holder && !k->remote;
    if (blocked(c) || (c->gate && !gate_opens(c)))
        return CURSOR_EMPTY;
    cursor_result result = CURSOR_EMPTY;
    if (k->siding)
        result = gate_keys_step(c->gate, train, budget, found, slot);
    else if (!c->holder || !cursor_held(k->queue, c->holder))
        result = cursor_step(k, fair, train, budget, found, slot);
    if (c->gate && result == CURSOR_EMPTY)
        gate_note_idleness(c);
    return result;
}

// CURSOR_AGAIN if it has used up its budget. What it finds has yet to enter the consumer's gate.
static cursor_result search(consumer *c, uint64_t train, flight **found) {
    if (c->gate)
        gate_begin_search(c);
    for (int budget = SEARCH_BUDGET; budget > 0;) {
        claim *from;
        unsigned slot;
        cursor_result result = step(c, train, &budget, &from, &slot);
        if (result == CURSOR_EMPTY ||
            (result == CURSOR_FOUND && (*found = take_slot(c, from, slot))))
            return result;
    }
    return CURSOR_AGAIN;
}

static uint64_t extend_train(flight *last) {
    queue *q = last->claim->queue;
    if (last->group)
        cursor_advance_group(q, last->group);
    return last->train ? last->train : (last->train = ++q->outlet->last_train);
}

static cursor_result take_one(consumer *c, flight *last, flight **found) {
    uint64_t train = last ? extend_train(last) : 0;
    cursor_result result = search(c, train, found);
    if (*found)
        (*found)->train = train;
    return result;
}

static cursor_result take_batch(consumer *c, flight **found) {
    batcher *all = c->batcher;
    if (blocked(c))
        return CURSOR_EMPTY;
    cursor_result result = CURSOR_FOUND;
    gate_begin_search(c);
    *found = batcher_take(all);
    for (int i = 0; !*found && result == CURSOR_FOUND && i < GATHER_BUDGET; i++) {
        flight *fl;
        result = search(c, batcher_train(all), &fl);
        if (result == CURSOR_FOUND && batcher_add(all, fl))
            *found = batcher_take(all);
    }
    if (!*found && batcher_end_round(all, result == CURSOR_EMPTY))
        *found = batcher_take(all);
    if (*found)
        return CURSOR_FOUND;
    return batcher_rest(all) && result == CURSOR_EMPTY ? CURSOR_EMPTY : CURSOR_AGAIN;
}

delivery *consumer_take_after(consumer *c, delivery *last) {
    broker *b = c->broker;
    cursor *k = c->cursor;
    flight *fl = NULL;
    broker_lock(b);
    cursor_result result = !c->batcher ? take_one(c, last ? FLIGHT_OF(last) : NULL, &fl)
                           : last      ? CURSOR_AGAIN
                                       : take_batch(c, &fl);
    if (fl && c->gate)
        gate_enter(fl);
    if (result == CURSOR_EMPTY && c->gate)
        gate_end_search(c);
    k->armed -= c->armed;
    c->armed = result == CURSOR_EMPTY;
    k->armed += c->armed;
    if (result == CURSOR_AGAIN)
        c->ready(c->user);
    if (fl && c->next) {
        DL_DELETE(k->consumers, c);
        DL_APPEND(k->consumers, c);
    }
    bool has_timer = false;
    for (const delivery *d = fl && !k->remote ? &fl->delivery : NULL; d; d = d->companion) {
        fl->delivery.alone |= flight_next_is_alone(b) || d->alone;
        has_timer |= message_has(d->message, FIELD_TIMER_KEY);
    }
    broker_unlock(b);
    if (has_timer && keyed_timers_screen(fl))
        return NULL;
    return fl ? &fl->delivery : NULL;
}

delivery *consumer_take(consumer *c) {
    return consumer_take_after(c, NULL);
}

void consumer_pause(broker *b, const char *name) {
    broker_lock(b);
    consumer *c = gates_find_consumer(b, name);
    if (c && c->batcher)
        batcher_pause(c->batcher);
    broker_unlock(b);
}
