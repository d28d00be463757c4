// Looking through a queue, or emptying it, a bounded step at a time.
#pragma once

#include "broker/types.h"
#include "selector/selector.h"

typedef enum {
    WALK_BROWSE,
    WALK_REMOVE,
    WALK_RETRY,     // sends dead letters back to where they failed
    WALK_MOVE,      // sends them to `target`, with no attempts used
    WALK_HAND_BACK, // lets go of lent messages
} walk_action;

typedef struct {
    bytes queue;
    walk_action action;
    const selector *selector; // or NULL
    const bytes *ids;         // of messages or letters, or NULL; sorted by walk_compare_ids
    size_t id_count;
    bytes target; // canonical
    size_t limit; // the most messages to match in one step
    bool dry;     // only count what the action would change
    // For WALK_BROWSE. It is a broker callback, and the message is only lent to it.
    void (*visit)(void *user, const message *m, unsigned attempts, message_state state);
    void *user;
    // Zero at first. A walk leaves out what arrives after its first step.
    int64_t next_place, last_position;
    // Of the latest step.
    size_t matched;
    bool finished;
} walk;

// All but WALK_BROWSE skip messages in flight, and wait for the commit of what they change.
bool walk_step(broker *b, walk *w, fault *f);
// Whether its selector and its ids both admit the message.
bool walk_wants(const walk *w, const message *m, unsigned attempts);
int walk_compare_ids(const void *left, const void *right);
