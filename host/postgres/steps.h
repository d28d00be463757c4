// The results of ctx:step for messages from outside brokers, where the data source is this server,
// so that any host finds them. They go by the listener's number in the inbox and the message's id.
#pragma once

#include "message/message.h"
#include "postgres/connection.h"

// Results that nobody has read for this long go, unless a dead letter has their message's id.
#define PG_STEPS_KEPT_MS (INT64_C(30) * 24 * 3600 * 1000)

// One listener's way to its results. Its workers share round trips and commits through it.
typedef struct pg_steps pg_steps;

pg_steps *pg_steps_open(pg_server *s, int64_t listener);
void pg_steps_close(pg_steps *s);
// Visits the message's results, if `visit` is given, and keeps them for that long from now on.
bool pg_steps_read(pg_steps *s, const message *m, int64_t keep_ms,
                   void (*visit)(bytes name, bytes result, void *user), void *user, fault *f);
// Returns once it is committed.
bool pg_steps_store(pg_steps *s, const message *m, bytes name, bytes result, fault *f);
// Whether any has been read or stored through it.
bool pg_steps_in_use(const pg_steps *s);
// How many this host has stored.
int64_t pg_steps_stored(void);

// Queues the deletion of the results of these messages, or of the messages of these dead letters.
void pg_steps_forget(pg_connection *c, int64_t listener, const message *const *messages,
                     size_t count);

// A message's id, as these tables and the timers' have it.
static inline bytes pg_message_id(const message *m) {
    return (bytes){(const char *)&m->id, sizeof m->id};
}
