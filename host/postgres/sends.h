// What a handler on PostgreSQL sends, stored in its own transaction. A message for a queue or topic
// of that same connection goes straight there. Any other waits in a queue named /pending/..., from
// which a relay takes it; a delayed one stays there until it is due.
#pragma once

#include "message/destination.h"
#include "message/message.h"
#include "postgres/connection.h"

// Names the queue in which sends for this host's own store wait. Call it before any handler runs.
void pg_sends_name_host(const char *id);
const char *pg_sends_local_queue(void);
// The queue or topic in PostgreSQL that a send to its connection means. It may point into
// `scratch`.
bool pg_sends_target(const message *m, char scratch[DESTINATION_SIZE], bytes *target, fault *f);

// Whether it can be stored. Call it for each send before pg_sends_store, so that a failure, which
// is FAULT_INVALID, is that one handler's.
bool pg_sends_check(const pg_server *s, const message *m, fault *f);
// Queues one statement that stores them all, in order, and does not wait. They stay the caller's.
void pg_sends_store(pg_connection *c, message *const *messages, size_t count);
// Call this after committing any, so that this host's relays need not wait for their next look.
void pg_sends_committed(const pg_server *s);
