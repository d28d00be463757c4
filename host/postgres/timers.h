// The timers of listeners whose data source is this server: see schema/1/flow.sql. A timer fires in
// the transaction that stores its message as a send, so it fires once among all the hosts.
#pragma once

#include "base/memory.h"
#include "message/message.h"
#include "postgres/connection.h"

// Work for one transaction. Zero-initialise it.
typedef struct {
    size_t changes, claims;
    int64_t earliest_ms; // of those that are set, on the steady clock; 0 for none
    buffer keys, dues, serials, hosts, messages;
    buffer claimed_keys, claimed_ids;
    ARRAY(uint64_t) key_hashes;
} pg_timer_work;

// These two copy what they are given. With no message the key's timer is cancelled.
void pg_timers_change(pg_timer_work *w, bytes key, const message *m, int64_t due_ms);
// `m` is a timer's message that is being handled.
void pg_timers_claim(pg_timer_work *w, const message *m);
// Whether the key may be among the changes.
bool pg_timers_changes(const pg_timer_work *w, bytes key);
static inline bool pg_timers_any(const pg_timer_work *w) {
    return w->changes || w->claims;
}
// Queues the claims and then the changes. A claim of one that has been withdrawn fails in a way
// that pg_inbox_repeated recognises.
void pg_timers_send(pg_timer_work *w, pg_connection *c);
// Call this once that may have committed, so that this host fires them on time.
void pg_timers_committed(const pg_timer_work *w, const pg_server *s);
void pg_timers_clear(pg_timer_work *w);

// Sets `withdrawn` for each of the messages. Call it with no transaction open.
bool pg_timers_look(pg_connection *c, const message *const *messages, size_t count, bool *withdrawn,
                    pg_error *e);

typedef struct {
    int64_t fired;
    int64_t next_in_ms; // INT64_MAX if there is none
} pg_firing;

// Fires a bounded part of what is due.
bool pg_timers_fire(pg_server *s, const atomic_bool *stop, pg_firing *out, fault *f);

// Whoever fires a server's timers in this process. Its owner sets the first three members.
typedef struct pg_timer_watch {
    const pg_server *server;
    void (*wake)(void *user); // under a lock, so it only signals
    void *user;
    // On the steady clock. It is brought forward, with a wake, when this host sets an earlier
    // timer.
    _Atomic int64_t due_ms;
    // For pg_timers_read_counts.
    _Atomic int64_t waiting, steps_kept;
    struct pg_timer_watch *next;
} pg_timer_watch;

void pg_timers_watch(pg_timer_watch *w);
void pg_timers_unwatch(pg_timer_watch *w);
// Returns whether that has brought `due_ms` forward.
bool pg_timers_due_by(pg_timer_watch *w, int64_t due_ms);

// Over all servers. The first two are as last counted, and the others since this host started.
typedef struct {
    int64_t waiting, steps_kept, fired, steps_stored;
} pg_flow_counts;

pg_flow_counts pg_timers_read_counts(void);
