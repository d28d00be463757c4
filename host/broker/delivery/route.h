// Putting messages on their queues, within those queues' limits. They can be taken at once, before
// any commit has stored them.
#pragma once

#include "broker/delivery/outlet.h"

struct router *router_open(void);
void router_close(struct router *r);

// Messages on their way in, with the keys of their dedup ids.
typedef struct {
    message *const *messages;
    size_t count;
    dedup_key *keys; // by message; NULL if none has a FIELD_DEDUP_ID
} consignment;

// Fills in the keys, which the caller frees. It may let go of the lock: see repeats_look_up. With
// an `id` for them all, its key comes after theirs.
bool route_look_up(broker *b, consignment *c, bytes id, fault *f);
// The key of that message, or NULL.
const dedup_key *route_key(const consignment *c, size_t index);

typedef enum {
    ROOM_CHECK,   // for messages that are routed now
    ROOM_RESERVE, // for those that the next commit routes: the room stays theirs until then
} room_use;

// Whether all the messages fit under every maxDepth, and the limit on queues.
bool route_admit(broker *b, const consignment *c, room_use use, fault *f);
// A finished call's sends are never refused for a maxDepth. If they pass one, its consumer gets no
// more messages until there is room.
bool route_admit_sends(consumer *sender, const consignment *c, fault *f);
// A queue that the consumer must wait for, or NULL. It never waits in a cycle of full queues.
const queue *route_awaited_room(consumer *c);
// Wakes the consumers that need wait no longer. Call it when a queue may have gained room.
void route_review_room(broker *b);
void route_forget_consumer(consumer *c);

// Takes the message, and drops it if it has a `key` that has been seen. Returns the segment that it
// is now the last of, or NULL if it was dropped.
segment *route_message(broker *b, message *m, const dedup_key *key);
// Takes the message, and counts it as a duplicate.
void route_drop_duplicate(broker *b, message *m);
void route_to(queue *q, message *m);
