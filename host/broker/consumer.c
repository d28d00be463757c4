#include "broker/consumer.h"

#include "base/clock.h"
#include "broker/flight.h"
#include "broker/queue.h"
#include "broker/run.h"
#include "broker/view.h"

#include <inttypes.h>

// How many messages one call may pass over while it has the broker locked.
#define SEARCH_BUDGET 512
#define TWIN_DELAY_MS 100
#define HOLDER_SEED 1

// Only a consumer that is being replaced, or one that shares, may be on a subscription already.
static bool may_join(const queue *q, const consumer_options *o, const char *selector, fault *f) {
    bool replacing = o->replaces && o->replaces->view->queue == q;
    bool same = bytes_equal(bytes_of(q->topic), bytes_of(o->destination)) &&
                bytes_equal(bytes_of(q->selector_text), bytes_of(selector));
    if (q->ephemeral == o->durable)
        return fault_set(f, FAULT_CONFLICT, "the subscription name '%s' is taken", o->subscription);
    for (const view *v = q->views; v; v = v->sibling) {
        for (const consumer *c = v->consumers; c; c = c->next) {
            if (c == o->replaces)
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
    b->text.len = 0;
    if (o->subscription)
        buffer_printf(&b->text, SUBSCRIPTION_PREFIX "%s%s", durable ? "" : "~", o->subscription);
    else
        buffer_printf(&b->text, SUBSCRIPTION_PREFIX "~~%" PRId64, b->last_queue_id + 1);
    queue *q = queue_find(b, buffer_bytes(&b->text));
    if (q)
        return may_join(q, o, selector, f) ? q : NULL;
    q = queue_ensure(b, buffer_bytes(&b->text));
    q->ephemeral = !durable;
    return q;
}

// Takes the compiled selector.
static view *open_view(broker *b, const consumer_options *o, const char *text, selector *compiled,
                       fault *f) {
    bytes name = bytes_of(o->destination);
    if (HASH_CNT(by_name, b->by_name) - b->topic_count >= QUEUES_MAX && o->remote &&
        !queue_find(b, name)) {
        fault_set(f, FAULT_TOO_LARGE, "cannot subscribe: the limit is %d queues", QUEUES_MAX);
        selector_free(compiled);
        return NULL;
    }
    if (destination_kind_of(name) != DESTINATION_TOPIC) {
        queue *q = queue_ensure(b, name);
        q->ephemeral = q->kind == DESTINATION_TEMPORARY;
        return view_open(q, text, compiled, o->remote);
    }
    queue *q = find_subscription(b, o, text, f);
    if (!q) {
        selector_free(compiled);
        return NULL;
    }
    queue_subscribe(q, o->destination, text, compiled);
    return view_open(q, NULL, NULL, o->remote);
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
    view *v = open_view(b, o, text, compiled, f);
    consumer *c = v ? NEW(consumer) : NULL;
    if (c) {
        *c = (consumer){.broker = b,
                        .view = v,
                        .name = memory_text(bytes_of(o->name)),
                        .dead_letter_queue = memory_text(bytes_of(o->dead_letter_queue)),
                        .retry = o->retry,
                        .holder = o->strict ? holder : 0,
                        .shared = o->shared,
                        .ready = o->ready,
                        .user = o->user};
        DL_PREPEND(v->consumers, c);
    }
    broker_unlock(b);
    return c;
}

void consumer_detach(consumer *c) {
    broker *b = c->broker;
    broker_lock(b);
    view *v = c->view;
    queue *q = v->queue;
    v->armed -= c->armed;
    DL_DELETE(v->consumers, c);
    if (!v->consumers)
        view_close(v);
    if (!q->views && q->ephemeral)
        queue_drop(q);
    broker_unlock(b);
    free(c->name);
    free(c->dead_letter_queue);
    free(c);
}

// Settles a lent message that must not reach the consumer, and returns whether it did.
static bool screen_lent(flight *fl) {
    queue *q = fl->run->queue;
    const message *m = fl->delivery.message;
    const dedup_entry *identity = run_identity(fl->run, fl->slot);
    feed_source source;
    if (!flight_lent(q, m, &source)) {
        flight_finish(fl, FATE_FORGET);
    } else if (identity && !flight_claim_identity(fl, identity)) {
        // An earlier feed's copy is still in flight, and may yet commit.
        flight_settle(fl, &(verdict){OUTCOME_SNOOZED, .delay_ms = TWIN_DELAY_MS});
    } else if (identity && dedup_seen(q->broker->dedup, identity, clock_steady_ms())) {
        flight_finish(fl, FATE_DUPLICATE);
    } else if (source.defective) {
        value reason = message_property(m, BYTES("deadLetterReason"));
        flight_settle(fl,
                      &(verdict){OUTCOME_REJECTED,
                                 .reason = reason.type == VALUE_STRING ? reason.text : NO_BYTES});
    } else {
        if (!(fl->run->noted & BIT(fl->slot)))
            fl->delivery.count += (unsigned)source.attempts;
        return false;
    }
    return true;
}

static bool blocked(const consumer *c) {
    queue *q = c->view->queue;
    return q->broker->stalled_until_ns || q->holdups || (c->holder && view_held(q, c->holder));
}

static view_result search(consumer *c, flight **found) {
    int budget = SEARCH_BUDGET;
    for (; !blocked(c); budget--) {
        run *r;
        unsigned slot;
        view_result result = view_next(c->view, &budget, &r, &slot);
        if (result != VIEW_FOUND)
            return result;
        if (r->segment->damaged & BIT(slot)) {
            flight_set_aside_damaged(r);
            continue;
        }
        flight *fl = flight_begin(r, slot, c);
        const message *m = fl->delivery.message;
        if (message_has(m, FIELD_SOURCE) && screen_lent(fl))
            continue;
        if (!m->expiration_ms || expiry_ms(m) > clock_steady_ms()) {
            *found = fl;
            return VIEW_FOUND;
        }
        flight_expire(fl);
    }
    return VIEW_EMPTY;
}

delivery *consumer_take(consumer *c) {
    broker *b = c->broker;
    view *v = c->view;
    flight *fl = NULL;
    broker_lock(b);
    view_result result = search(c, &fl);
    v->armed -= c->armed;
    c->armed = result == VIEW_EMPTY;
    v->armed += c->armed;
    if (result == VIEW_PAUSED)
        c->ready(c->user);
    if (fl && c->next) {
        DL_DELETE(v->consumers, c);
        DL_APPEND(v->consumers, c);
    }
    if (fl && b->careful_countdown && !v->remote)
        fl->delivery.alone = --b->careful_countdown == 0;
    broker_unlock(b);
    return fl ? &fl->delivery : NULL;
}
