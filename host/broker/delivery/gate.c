#include "broker/delivery/gate.h"

#include "base/log.h"
#include "broker/agenda.h"
#include "broker/delivery/gate_keys.h"
#include "broker/delivery/gates.h"
#include "broker/delivery/hold_log.h"

#include <inttypes.h>
#include <sys/param.h>

// A message that has failed as a probe stays out of the way for at least this many pauses, so that
// one that can never succeed does not keep the breaker open.
#define PAUSES_BETWEEN_PROBES 100

static void read_clock(gate *g) {
    if (g->pace.interval_ns || g->breaker.most_failures)
        g->now_ns = clock_steady_ns();
}

void gate_begin_search(consumer *c) {
    gate *g = c->gate;
    read_clock(g);
    if (g->openings.count)
        gate_keys_open(g);
}

void gate_end_search(consumer *c) {
    gate_keys_set_alarm(c->gate, ranking_lowest(&c->gate->openings));
}

static bool admits_listener(gate *g) {
    if (g->whole.back_offs)
        return false;
    if (!breaker_admits(&g->breaker, gate_now_ms(g))) {
        if (g->breaker.probe_ms && !g->breaker.probing)
            gate_keys_set_alarm(g, g->breaker.probe_ms * NS_PER_MS);
        return false;
    }
    int64_t opening_ns = gate_opening_ns(g, &g->whole);
    if (opening_ns <= g->now_ns || g->consumer->cursor->siding)
        return true;
    g->whole.waited = true;
    gate_keys_set_alarm(g, opening_ns);
    return false;
}

static void want_retries(gate *g) {
    g->wants_retries = true;
    agenda_hurry(g->broker);
}

bool gate_opens(consumer *c) {
    gate *g = c->gate;
    if (c->cursor->loading || !admits_listener(g))
        return false;
    // A message that has never failed makes the best probe.
    c->cursor->retry_went_last |= g->breaker.probe_ms != 0;
    return true;
}

void gate_note_idleness(consumer *c) {
    gate *g = c->gate;
    g->whole.waited = false;
    if (g->breaker.probe_ms && !g->sought_retries) {
        g->sought_retries = true;
        want_retries(g);
    }
}

void gate_issue_ticket(flight *fl) {
    const siding *aside = fl->consumer->cursor->siding;
    fl->ticket.key = aside ? siding_key(aside, fl->delivery.message) : WHOLE_LISTENER;
    if (fl->consumer->gate->strict) {
        fl->holder = fl->ticket.key;
        fl->follows = true;
    }
}

bool gate_admits(const flight *fl) {
    gate *g = fl->consumer->gate;
    int64_t key = fl->ticket.key;
    if (!admits_listener(g))
        return false;
    if (key == WHOLE_LISTENER || gate_keys_admit(g, key))
        return true;
    gate_keys_state(g, key)->awaited = true;
    gate_keys_review(g, key);
    return false;
}

static void start_beat(gate *g, key_state *state, ticket *t) {
    t->started_ns = g->now_ns = clock_steady_ns();
    t->start = ++state->starts;
    state->beat_ns = pace_start(&g->pace, gate_beat_ns(g, state), g->now_ns, state->waited);
    if (state->waited && t->key != WHOLE_LISTENER)
        state->waited = siding_first(g->consumer->cursor->siding, t->key) >= 0;
    if (state->beat_ns - g->now_ns > UNLOGGED_BEAT_NS)
        hold_log_add(g->broker, g->id, LOGGED_BEAT,
                     (logged_hold){t->key, state->beat_ns / NS_PER_MS + 1});
}

void gate_enter(flight *fl) {
    gate *g = fl->consumer->gate;
    ticket *t = &fl->ticket;
    t->entered = true;
    t->probe = breaker_begin_call(&g->breaker);
    if (!g->pace.interval_ns && !g->most_calls)
        return;
    key_state *state = gate_keys_state(g, t->key);
    if (g->most_calls)
        g->keys_busy += ++state->calls == g->most_calls;
    if (g->pace.interval_ns)
        start_beat(g, state, t);
}

static void note_breaker_change(gate *g, bool probe) {
    const char *name = g->consumer->name;
    int64_t probe_ms = g->breaker.probe_ms;
    if (!probe_ms) {
        want_retries(g);
        log_info("listener %s goes on: a call has succeeded, which closes its circuit breaker",
                 name);
        return;
    }
    hold_log_erase(g->broker, g->id, LOGGED_BREAKER);
    hold_log_add(g->broker, g->id, LOGGED_BREAKER, (logged_hold){WHOLE_LISTENER, probe_ms});
    g->logged_open = true;
    if (!probe)
        log_warn("listener %s is held: %u calls in a row have failed. Its circuit breaker tries "
                 "one message every %" PRId64 " ms",
                 name, g->breaker.failures, g->breaker.pause_ms);
}

static void end_key_call(gate *g, const ticket *t) {
    key_state *state = gate_keys_state(g, t->key);
    if (t->started_ns)
        state->beat_ns = pace_end(&g->pace, state->beat_ns, t->started_ns, g->now_ns,
                                  (uint16_t)(state->starts - t->start));
    if (g->most_calls && state->calls-- == g->most_calls) {
        g->keys_busy--;
        gate_keys_review(g, t->key);
    }
}

void gate_leave(flight *fl, call_result result) {
    gate *g = fl->consumer->gate;
    ticket *t = &fl->ticket;
    bool was_wary = g->breaker.failures || g->breaker.probe_ms;
    t->entered = g->sought_retries = false;
    read_clock(g);
    if (g->pace.interval_ns || g->most_calls)
        end_key_call(g, t);
    if (breaker_end_call(&g->breaker, t->probe, result, gate_now_ms(g)))
        note_breaker_change(g, t->probe);
    if (was_wary)
        cursor_wake_consumer(fl->consumer);
}

int64_t gate_excuse_ms(const consumer *c) {
    const breaker *b = &c->gate->breaker;
    return b->probe_ms ? MAX(c->retry.max_delay_ms, PAUSES_BETWEEN_PROBES * b->pause_ms) : 0;
}

// A listener with one message to try, such as a strict one, takes a while to open its breaker, and
// must not be slower to notice the end of an outage meanwhile.
int64_t gate_longest_retry_ms(const consumer *c, unsigned count) {
    const breaker *b = &c->gate->breaker;
    return b->failures >= count ? MAX(b->pause_ms, c->retry.delay_ms) : INT64_MAX;
}

void gate_back_off(consumer *c, int64_t key, int64_t until_ms) {
    gate *g = gates_ensure(c);
    gates_add_back_off(g, key, until_ms);
    hold_log_add(c->broker, g->id, LOGGED_BACK_OFF, (logged_hold){key, until_ms});
}

void gate_wake_at(consumer *c, int64_t due_ms) {
    gate_keys_set_alarm(gates_ensure(c), due_ms * NS_PER_MS);
}
