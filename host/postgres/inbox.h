// The inbox holds the messages from outside brokers that each listener has finished, on any host.
// A listener goes by its identity, which outlasts a change of name.
#pragma once

#include "message/message.h"
#include "postgres/connection.h"

typedef struct {
    unsigned char digest[16];
} inbox_key;

// What the inbox's tables call the listener.
int64_t pg_inbox_listener(bytes identity);
// The same on each delivery of a lent message, and on each host, if it has a FIELD_IDENTITY.
inbox_key pg_inbox_key(int64_t listener, const message *m);
// The same from its FIELD_IDENTITY, or else from the bytes of its id.
inbox_key pg_inbox_key_of(int64_t listener, bytes identity);

// Sets `found` for each key that is there. It answers only once a synchronous standby has those.
// Call it with no transaction open.
bool pg_inbox_look(pg_connection *c, int64_t listener, const inbox_key *keys, size_t count,
                   bool *found, pg_error *e);
// Queues their insertion. It waits for any other transaction that has inserted one, and fails if
// that commits: see pg_inbox_repeated.
void pg_inbox_record(pg_connection *c, int64_t listener, const inbox_key *keys, size_t count);
// The same two for messages that a batch has set aside, whose dead letters commit later. Give them
// keys of their own. A reason that is found is the caller's to free; the others are left alone.
bool pg_inbox_look_for_rejections(pg_connection *c, int64_t listener, const inbox_key *keys,
                                  size_t count, char **reasons, pg_error *e);
void pg_inbox_record_rejections(pg_connection *c, int64_t listener, const inbox_key *keys,
                                size_t count, char *const *reasons);
bool pg_inbox_repeated(const pg_error *e);
// Queues the deletion of up to `most` keys that are older than the window. Time in which no host
// has called this hardly counts, since the outside broker has not been heard from then.
void pg_inbox_prune(pg_connection *c, int64_t listener, int64_t window_ms, int64_t most);
