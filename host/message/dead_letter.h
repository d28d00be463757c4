// Making a dead letter from a message, and the message again from a dead letter.
#pragma once

#include "message/destination.h"
#include "message/draft.h"

// Where what is found damaged on disk is set aside.
#define DAMAGED_QUEUE DEAD_LETTER_PREFIX "moonbean_damaged"

typedef struct {
    const char *destination; // canonical; NULL for DLQ.<the message's destination's name>
    const char *listener;
    bytes reason, trace;
} dead_letter;

// `origin` names the queue that a retry goes to; it is empty where there is nothing to retry.
message *dead_letter_make(draft *d, bytes origin, const message *m, const dead_letter *letter);
// NULL for a message that cannot be retried.
message *dead_letter_revive(draft *d, const message *m);
// What takes the place of a record that was found damaged. Its body is what was found.
message *dead_letter_stand_in(bytes remains);
