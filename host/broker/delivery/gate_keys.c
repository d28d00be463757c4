#include "broker/delivery/gate_keys.h"

#include "broker/agenda.h"

// After a key's turn, the cursor gets this long to find a message of its own.
#define STEPS_BETWEEN_TURNS 4096

static bool is_in_use(void *entry, void *user) {
    const key_state *state = entry;
    const gate *g = user;
    return state->beat_ns > g->now_ns || state->calls || state->back_offs || state->scheduled ||
           state->awaited;
}

key_state *gate_keys_state(gate *g, int64_t key) {
    if (key == WHOLE_LISTENER)
        return &g->whole;
    if (!g->keys)
        g->keys = key_table_new(sizeof(key_state), is_in_use, g);
    return key_table_ensure(g->keys, key);
}

static const key_state *peek(const gate *g, int64_t key) {
    static const key_state unused;
    const key_state *state = g->keys ? key_table_find(g->keys, key) : NULL;
    return state ? state : &unused;
}

// By anything but its beat.
static bool is_held(const gate *g, int64_t key, const key_state *state) {
    return state->back_offs || (g->most_calls && state->calls >= g->most_calls) ||
           (g->strict && cursor_held(g->consumer->cursor->queue, key));
}

bool gate_keys_admit(const gate *g, int64_t key) {
    const key_state *state = peek(g, key);
    return gate_opening_ns(g, state) <= g->now_ns && !is_held(g, key, state);
}

void gate_keys_set_alarm(gate *g, int64_t due_ns) {
    gates *all = g->broker->gates;
    if (due_ns < g->alarm_ns)
        g->alarm_ns = due_ns;
    if (due_ns < all->alarm_ns) {
        all->alarm_ns = due_ns;
        agenda_wake(g->broker);
    }
}

void gate_keys_review(gate *g, int64_t key) {
    const siding *aside = g->consumer ? g->consumer->cursor->siding : NULL;
    if (!aside)
        return;
    const key_state *known = peek(g, key);
    if (known->scheduled || is_held(g, key, known))
        return;
    int64_t first = siding_first(aside, key);
    if (first < 0 && !known->awaited)
        return;
    key_state *state = gate_keys_state(g, key);
    int64_t opening_ns = gate_opening_ns(g, state);
    state->scheduled = true;
    if (opening_ns > g->now_ns) {
        state->waited = true;
        ranking_add(&g->openings, opening_ns, key);
        gate_keys_set_alarm(g, opening_ns);
    } else {
        state->awaited = false;
        int lane = first < 0 ? 0 : LANE_OF(KEY_OF(first));
        ranking_add(&g->turns, LANE_START(lane) + ++g->last_turn, key);
        cursor_wake_consumer(g->consumer);
    }
}

static void reschedule_first(gate *g, ranking *from) {
    int64_t key = ranking_take(from);
    gate_keys_state(g, key)->scheduled = false;
    gate_keys_review(g, key);
}

void gate_keys_open(gate *g) {
    for (int budget = STEPS_BETWEEN_TURNS; budget && ranking_lowest(&g->openings) <= g->now_ns;
         budget--)
        reschedule_first(g, &g->openings);
    gate_keys_set_alarm(g, ranking_lowest(&g->openings));
}

// Whether the message at this place in the siding goes before those that the cursor has yet to see.
static bool goes_first(const gate *g, const cursor *k, int64_t place) {
    int64_t unseen = cursor_first_unseen(k);
    return unseen > KEY_OF(place) &&
           (LANE_OF(unseen) > LANE_OF(KEY_OF(place)) || !g->steps_before_turn);
}

// Among very many keys, each one's state is far from the cache. It can come while a call runs.
static void prefetch_next(const gate *g, const claim *c, unsigned slot) {
    uint64_t later = c->slots[STATE_WAITING] & ~c->segment->damaged & ALL_SLOTS << slot << 1;
    if (later && g->keys && key_table_is_large(g->keys))
        key_table_prefetch(g->keys, siding_key(g->consumer->cursor->siding,
                                               c->segment->messages[FIRST_SLOT(later)]));
}

// A retry always waits for a turn, so that retries cannot keep new messages waiting.
static cursor_result step_to_unseen(gate *g, uint64_t train, int *budget, claim **found,
                                    unsigned *slot) {
    cursor *k = g->consumer->cursor;
    g->steps_before_turn -= g->steps_before_turn > 0;
    cursor_result result = cursor_step(k, false, train, budget, found, slot);
    if (result != CURSOR_FOUND || (*found)->segment->damaged & BIT(*slot))
        return result;
    int64_t key = siding_key(k->siding, (*found)->segment->messages[*slot]);
    prefetch_next(g, *found, *slot);
    int64_t first = siding_first(k->siding, key);
    if ((first < 0 || first >= PLACE((*found)->key, *slot)) && !((*found)->noted & BIT(*slot)) &&
        gate_keys_admit(g, key)) {
        g->steps_before_turn = 0;
        return CURSOR_FOUND;
    }
    cursor_set_aside(k, key, *found, *slot);
    gate_keys_review(g, key);
    return CURSOR_AGAIN;
}

cursor_result gate_keys_step(gate *g, uint64_t train, int *budget, claim **found, unsigned *slot) {
    cursor *k = g->consumer->cursor;
    while (k->released.count)
        gate_keys_review(g, k->released.items[--k->released.count]);
    if (!g->turns.count)
        return step_to_unseen(g, train, budget, found, slot);
    int64_t key = g->turns.items[0].key, first = siding_first(k->siding, key);
    if (first < 0 || !gate_keys_admit(g, key)) {
        *budget -= 1;
        reschedule_first(g, &g->turns);
        return CURSOR_AGAIN;
    }
    if (!goes_first(g, k, first))
        return step_to_unseen(g, train, budget, found, slot);
    cursor_result result = cursor_step_aside(k, key, train, budget, found, slot);
    if (result == CURSOR_FOUND) {
        g->steps_before_turn = STEPS_BETWEEN_TURNS;
        reschedule_first(g, &g->turns);
    }
    return result;
}
