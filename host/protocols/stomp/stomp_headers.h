// What the headers of SEND, SUBSCRIBE and UNSUBSCRIBE ask for, as the clients of ActiveMQ, Artemis
// and RabbitMQ spell them. What cannot be done as it would be there is refused by name.
#pragma once

#include "frame/frame.h"
#include "message/destination.h"
#include "session/types.h"

// What must be known of a SEND before its draft is filled in. Any string may be absent.
typedef struct {
    bytes destination, reply_to, transaction;
    bool foreign; // stomp_apply_foreign may have something to do
} stomp_send;

// The request points into the frame and into the rest of this.
typedef struct {
    subscription_request request;
    destination_source source;
    char name[2 * DESTINATION_SIZE];
} stomp_subscription;

// The first of two synonymous headers that the frame has.
bytes stomp_either(const frame *fr, const char *name, const char *synonym);
// Reads a header that is true or false, in any letter case. `*out` stays as it is if there is none.
bool stomp_read_flag(const frame *fr, const char *name, bool *out, fault *f);
stomp_send stomp_read_send(const frame *fr);
// Applies the headers that are ordinary properties on every other way in. Call it once the draft
// has all the frame's headers.
bool stomp_apply_foreign(const frame *fr, draft *d, fault *f);
// Whether it is one of ActiveMQ's lists, in which each destination has its prefix.
bool stomp_is_composite(bytes destination);
// Takes the first destination off a list, which is absent after its last.
bytes stomp_next_destination(bytes *list);
bool stomp_read_subscribe(const frame *fr, stomp_subscription *out, fault *f);
// In the request, `durable` says that the subscription is to be deleted.
bool stomp_read_unsubscribe(const frame *fr, stomp_subscription *out, fault *f);
