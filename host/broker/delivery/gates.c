#include "broker/delivery/gates.h"

#include "broker/agenda.h"
#include "broker/delivery/gate_keys.h"
#include "broker/delivery/hold_log.h"
#include "broker/queues/catalog.h"

#include <sys/param.h>

#define TIDY_EVERY_NS (250 * NS_PER_MS)
#define BACK_OFFS_PER_COMMIT 4096

gates *gates_open(void) {
    gates *all = NEW(gates);
    all->alarm_ns = INT64_MAX;
    return all;
}

void gates_close(gates *all) {
    gate *g = all->by_id;
    HASH_CLEAR(hh, all->by_id);
    for (gate *next; g; g = next) {
        next = g->hh.next;
        key_table_free(g->keys);
        ranking_clear(&g->back_offs);
        free(g);
    }
    free(all);
}

static gate *find(const broker *b, int64_t id) {
    gate *g;
    HASH_FIND(hh, b->gates->by_id, &id, sizeof id, g);
    return g;
}

static gate *ensure(broker *b, int64_t id) {
    gate *g = find(b, id);
    if (!g) {
        g = NEW(gate);
        *g = (gate){b, id, .now_ns = clock_steady_ns(), .alarm_ns = INT64_MAX};
        HASH_ADD(hh, b->gates->by_id, id, sizeof g->id, g);
    }
    return g;
}

gate *gates_ensure(consumer *c) {
    if (!c->gate) {
        c->gate = ensure(c->broker, c->identity);
        c->gate->consumer = c;
    }
    return c->gate;
}

consumer *gates_find_consumer(const broker *b, const char *name) {
    for (const gate *g = b->gates->by_id; g; g = g->hh.next)
        if (g->consumer && strcmp(g->consumer->name, name) == 0)
            return g->consumer;
    return NULL;
}

void gates_add_back_off(gate *g, int64_t key, int64_t until_ms) {
    bool whole = key == WHOLE_LISTENER;
    int64_t *last_ms = whole ? &g->last_whole_back_off_ms : &g->last_back_off_ms;
    *last_ms = MAX(*last_ms, until_ms);
    g->keys_backed_off += gate_keys_state(g, key)->back_offs++ == 0 && !whole;
    ranking_add(&g->back_offs, until_ms, key);
}

static void end_first_back_off(gate *g) {
    int64_t key = ranking_take(&g->back_offs);
    if (--gate_keys_state(g, key)->back_offs)
        return;
    if (key != WHOLE_LISTENER) {
        g->keys_backed_off--;
        gate_keys_review(g, key);
    } else if (g->consumer) {
        g->consumer->cursor->retry_went_last = false;
        cursor_wake_consumer(g->consumer);
    }
}

// The timer of retries stands in for a back-off whose message has gone.
void gates_end_back_offs(broker *b, int64_t fired_ms) {
    int64_t released_ms = MIN(fired_ms, agenda_due_ms(b, TIMER_RETRY) - 1);
    for (gate *g = b->gates->by_id; g; g = g->hh.next) {
        for (int i = 0; i < BACK_OFFS_PER_COMMIT && ranking_lowest(&g->back_offs) <= released_ms;
             i++)
            end_first_back_off(g);
        agenda_due_by(b, TIMER_RETRY, ranking_lowest(&g->back_offs));
    }
}

static void load_hold(void *user, int64_t id, logged_kind kind, logged_hold hold) {
    broker *b = user;
    if (kind == LOGGED_BREAKER) {
        gate *g = ensure(b, id);
        g->breaker.probe_ms = hold.until_ms;
        g->logged_open = true;
    } else if (hold.until_ms <= agenda_horizon_ms(b)) {
        return;
    } else if (kind == LOGGED_BACK_OFF) {
        gates_add_back_off(ensure(b, id), hold.key, hold.until_ms);
    } else {
        key_state *state = gate_keys_state(ensure(b, id), hold.key);
        state->beat_ns = MAX(state->beat_ns, MIN(hold.until_ms, INT64_MAX / NS_PER_MS) * NS_PER_MS);
    }
}

bool gates_load(broker *b, fault *f) {
    b->gates->restarted_ns = catalog_queue_count(b) ? clock_steady_ns() : 0;
    if (!hold_log_read(b, load_hold, b, f))
        return false;
    gates_end_back_offs(b, 0);
    return true;
}

void gates_simulate(broker *b) {
    b->gates->exact = true;
}

// A limit that has been raised applies at once.
static bool reset_key(void *entry, void *user) {
    key_state *state = entry;
    const gate *g = user;
    const pace *p = &g->pace;
    state->beat_ns = MIN(state->beat_ns, g->now_ns + p->burst_ns + p->interval_ns);
    state->scheduled = state->awaited = false;
    return true;
}

static void set_breaker(gate *g, const limit_policy *limits) {
    breaker *b = &g->breaker;
    b->most_failures = limits->breaker_failures;
    b->pause_ms = limits->breaker_pause_ms;
    b->failures = b->most_failures ? b->failures : 0;
    b->probe_ms = MIN(b->probe_ms, gate_now_ms(g) + b->pause_ms);
    g->sought_retries = false;
    if (b->probe_ms && !b->most_failures) {
        b->probe_ms = 0;
        g->wants_retries = true;
        agenda_note(g->broker);
    }
}

static void forget_turns(gate *g) {
    ranking_clear(&g->openings);
    ranking_clear(&g->turns);
}

void gates_attach(consumer *c, const limit_policy *limits, bool strict) {
    const gates *all = c->broker->gates;
    if (!limits->rate_calls && !limits->key && !limits->breaker_failures &&
        !find(c->broker, c->identity))
        return;
    gate *g = gates_ensure(c);
    g->now_ns = clock_steady_ns();
    g->pace = pace_of(limits, all->exact);
    g->first_beat_ns =
        all->restarted_ns + MIN(g->pace.burst_ns + g->pace.interval_ns, UNLOGGED_BEAT_NS);
    g->most_calls = limits->key ? limits->calls_per_key : 0;
    g->strict = limits->key && strict;
    set_breaker(g, limits);
    forget_turns(g);
    reset_key(&g->whole, g);
    if (g->keys)
        key_table_each(g->keys, reset_key, g);
    if (limits->key)
        c->cursor->siding = siding_new(limits->key, (uint64_t)g->id);
}

void gates_detach(consumer *c) {
    if (!c->gate || c->gate->consumer != c)
        return;
    c->gate->consumer = NULL;
    forget_turns(c->gate);
}

int64_t gates_alarm_ns(const broker *b) {
    return b->gates->alarm_ns;
}

static void tidy(gates *all, int64_t now_ns) {
    all->tidied_ns = now_ns;
    for (gate *g = all->by_id; g; g = g->hh.next) {
        g->now_ns = now_ns;
        if (g->keys)
            key_table_tidy(g->keys);
        if (g->consumer && g->consumer->cursor->siding)
            siding_tidy(g->consumer->cursor->siding);
    }
}

// A consumer that is woken searches, and that sets its alarm again.
void gates_ring(broker *b) {
    gates *all = b->gates;
    int64_t now_ns = all->by_id ? clock_steady_ns() : 0;
    if (now_ns - all->tidied_ns >= TIDY_EVERY_NS)
        tidy(all, now_ns);
    if (now_ns < all->alarm_ns)
        return;
    all->alarm_ns = INT64_MAX;
    for (gate *g = all->by_id; g; g = g->hh.next) {
        bool due = g->alarm_ns <= now_ns;
        g->alarm_ns = due ? INT64_MAX : g->alarm_ns;
        all->alarm_ns = MIN(all->alarm_ns, g->alarm_ns);
        if (due && g->consumer)
            cursor_wake_consumer(g->consumer);
    }
}

static bool serves(const gate *g, int64_t queue) {
    return g->consumer && g->consumer->cursor->queue->id == queue;
}

int64_t gates_take_wish(broker *b) {
    for (gate *g = b->gates->by_id; g; g = g->hh.next) {
        if (g->wants_retries && g->consumer) {
            g->wants_retries = false;
            return g->consumer->cursor->queue->id;
        }
    }
    return 0;
}

void gates_note_wish_granted(broker *b, int64_t queue) {
    for (gate *g = b->gates->by_id; g; g = g->hh.next) {
        if (g->logged_open && !g->breaker.probe_ms && !g->wants_retries && serves(g, queue)) {
            g->logged_open = false;
            hold_log_erase(b, g->id, LOGGED_BREAKER);
        }
    }
}

static void lift(gate *g) {
    if (g->back_offs.count)
        hold_log_erase(g->broker, g->id, LOGGED_BACK_OFF);
    while (g->back_offs.count)
        end_first_back_off(g);
    g->last_back_off_ms = g->last_whole_back_off_ms = 0;
    g->breaker.probe_ms = MIN(g->breaker.probe_ms, clock_steady_ms());
    cursor_wake_consumer(g->consumer);
}

void gates_lift(broker *b, int64_t queue) {
    for (gate *g = b->gates->by_id; g; g = g->hh.next)
        if (serves(g, queue))
            lift(g);
}

static bool has_untaken(const queue *q) {
    return queue_depth(q) > q->outlet->in_flight + q->saved.delayed;
}

void gates_list_holds(const consumer *c, hold_list *holds) {
    const gate *g = c->gate;
    if (!g)
        return;
    const siding *aside = c->cursor->siding;
    int64_t opening_ns = gate_opening_ns(g, &g->whole);
    if (g->breaker.probe_ms)
        ARRAY_PUSH(*holds, (hold_status){HOLD_BREAKER, .until_ms = g->breaker.probe_ms});
    if (g->whole.back_offs)
        ARRAY_PUSH(*holds, (hold_status){HOLD_BACK_OFF, .until_ms = g->last_whole_back_off_ms});
    if (!aside && opening_ns > clock_steady_ns() && has_untaken(c->cursor->queue))
        ARRAY_PUSH(*holds, (hold_status){HOLD_RATE, .until_ms = opening_ns / NS_PER_MS + 1});
    if (!aside)
        return;
    if (g->keys_backed_off)
        ARRAY_PUSH(*holds,
                   (hold_status){HOLD_BACK_OFF, g->last_back_off_ms, .keys = g->keys_backed_off});
    if (g->openings.count)
        ARRAY_PUSH(*holds, (hold_status){HOLD_RATE, ranking_lowest(&g->openings) / NS_PER_MS + 1,
                                         .keys = g->openings.count});
    if (g->keys_busy && siding_count(aside))
        ARRAY_PUSH(*holds, (hold_status){HOLD_CALLS_PER_KEY, .keys = g->keys_busy});
}

loan_holds gates_loan_holds(const consumer *c) {
    const gate *g = c->gate;
    if (!g)
        return (loan_holds){0};
    return (loan_holds){c->cursor->siding ? siding_count(c->cursor->siding) : 0,
                        g->whole.back_offs ? g->last_whole_back_off_ms : g->breaker.probe_ms,
                        !g->whole.back_offs && g->breaker.probe_ms && !g->breaker.probing};
}
