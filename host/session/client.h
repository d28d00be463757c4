// Who is at the other end of a session, and the names that are theirs alone.
#pragma once

#include "access/access.h"
#include "message/destination.h"
#include "session/types.h"

#define CLIENT_SECRET_SIZE 33

typedef struct {
    broker *broker;
    peer *peer;
    const session_protocol *protocol;
    access_pass pass;
    char secret[CLIENT_SECRET_SIZE]; // prefixes the names of its temporary queues
    char *id;                        // its own choice, or NULL; prefixes its subscriptions' names
} client;

// Any user may send to a temporary queue, so each one's name holds one of these.
void client_make_secret(char out[CLIENT_SECRET_SIZE]);
// Whether the text spells one of the client's own temporary queues, and not another's.
bool client_owns(bytes text);
// The broker's name for the temporary queue that the client calls `name`.
bytes client_private_queue(const client *c, bytes name, char out[DESTINATION_SIZE]);
// The broker's name for what the client would subscribe to as `text`.
bool client_source(const client *c, bytes text, char out[DESTINATION_SIZE], fault *f);
// The client's name for one of its own temporary queues, or else an absent string.
bytes client_alias(const char *source, char out[DESTINATION_SIZE]);
// Appends the broker's name for a topic subscription, and a NUL.
bool client_subscription_name(client *c, bytes name, bool unscoped, buffer *out, fault *f);
