// A gate's data, which gate.c, gates.c and gate_keys.c share. Times are on the steady clock.
#pragma once

#include "base/clock.h"
#include "broker/delivery/breaker.h"
#include "broker/delivery/key_table.h"
#include "broker/delivery/outlet.h"
#include "broker/delivery/pace.h"
#include "broker/delivery/ranking.h"

// What stands for the listener as a whole among its keys.
#define WHOLE_LISTENER 0
// A beat that is nearer than this is not stored. Instead a host that restarts begins with a wait.
#define UNLOGGED_BEAT_NS (1000 * NS_PER_MS)

// What holds one key.
typedef struct {
    int64_t key;
    int64_t beat_ns;
    uint16_t calls;  // in progress, if there is a limit to those
    uint16_t starts; // so far, wrapping round
    unsigned back_offs : 29;
    bool scheduled : 1; // it is in `openings` or `turns`
    bool waited : 1;    // a message has had to wait for the beat
    bool awaited : 1;   // gate_admits has refused a message
} key_state;

struct gate {
    broker *broker;
    int64_t id;         // of its listener, through reloads and restarts
    consumer *consumer; // NULL while that is not deployed
    int64_t now_ns;     // as last read
    int64_t alarm_ns;   // when its consumer is to be woken, or INT64_MAX

    pace pace;
    int64_t first_beat_ns; // no key's is earlier
    unsigned most_calls;   // for each key, or 0
    bool strict;           // a retry holds its key
    breaker breaker;
    bool sought_retries; // for want of a message to probe with, since the last call ended
    bool wants_retries;
    bool logged_open; // it stays so until its retries have come forward, in case the host dies

    key_state whole;
    key_table *keys;   // made on first use
    ranking back_offs; // by when they end, in milliseconds
    int64_t last_back_off_ms, last_whole_back_off_ms;
    size_t keys_backed_off, keys_busy;

    // The keys that have messages in the cursor's siding, and wait only for these two.
    ranking openings; // by when their beats allow a call
    ranking turns;    // by lane, and then in the order that they came
    int64_t last_turn;
    int steps_before_turn; // for messages that the cursor has not yet looked at
    UT_hash_handle hh;
};

typedef struct gates {
    gate *by_id;
    int64_t alarm_ns;     // none of theirs is earlier
    int64_t restarted_ns; // 0 if the database is new
    int64_t tidied_ns;
    bool exact; // see pace_of
} gates;

static inline int64_t gate_now_ms(const gate *g) {
    return g->now_ns / NS_PER_MS;
}

static inline int64_t gate_beat_ns(const gate *g, const key_state *state) {
    return state->beat_ns > g->first_beat_ns ? state->beat_ns : g->first_beat_ns;
}

// When the rate next allows a call.
static inline int64_t gate_opening_ns(const gate *g, const key_state *state) {
    return g->pace.interval_ns ? gate_beat_ns(g, state) - g->pace.burst_ns : 0;
}
