// Looking through a queue, or emptying it, a bounded step at a time.
#pragma once

#include "broker/broker.h"
#include "selector/selector.h"

typedef enum {
    SCAN_BROWSE,
    SCAN_REMOVE,
    SCAN_RETRY,  // sends dead letters back to where they failed
    SCAN_RECALL, // lets go of lent messages
} scan_action;

typedef enum { STATE_WAITING, STATE_DELAYED, STATE_RETRYING, STATE_IN_FLIGHT } message_state;

typedef struct {
    bytes queue;
    scan_action action;
    const selector *selector; // or NULL
    const bytes *ids;         // of messages or letters, or NULL; sorted by scan_compare_ids
    size_t id_count;
    size_t limit; // the most messages to match in one step
    bool dry;     // only count what the action would change
    // For SCAN_BROWSE. It is a broker callback, and the message is only lent to it.
    void (*visit)(void *user, const message *m, unsigned attempts, message_state state);
    void *user;
    // Zero at first. A scan leaves out what arrives after its first step.
    int64_t next_place, last_position;
    // Of the latest step.
    size_t matched;
    bool finished;
} scan;

// All but SCAN_BROWSE skip messages in flight, and wait for the commit of what they change.
bool scan_step(broker *b, scan *s, fault *f);
int scan_compare_ids(const void *left, const void *right);
