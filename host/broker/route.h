// Putting messages on their queues. They can be taken at once, before any commit has stored them.
#pragma once

#include "broker/state.h"

// Whether all the messages fit, less `leaving`'s one that is being acknowledged. With `reserve`,
// the room stays theirs until the next commit.
bool route_admit(broker *b, message *const *messages, size_t count, const queue *leaving,
                 bool reserve, fault *f);
// Whether the message's destination has seen the id. With `remember`, it has from now on.
bool route_seen(broker *b, const message *m, bytes id, bool remember);
// Takes the message. With `dedup`, a repeat of its FIELD_DEDUP_ID is dropped.
// Returns the segment that it is now the last of, or NULL if it was dropped.
segment *route_message(broker *b, message *m, bool dedup);
// Takes the message, and counts it as a duplicate.
void route_drop_duplicate(broker *b, message *m);
void route_to(queue *q, message *m);
// The open batch's segments take no more messages.
void route_close_segments(broker *b);
