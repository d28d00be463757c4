// Making a dead letter from a message, and the message again from a dead letter.
#pragma once

#include "broker/state.h"

typedef struct {
    const char *destination; // canonical; NULL for DLQ.<the message's destination's name>
    const char *listener;
    bytes reason, trace;
} dead_letter;

// `from` is the queue that the message leaves.
message *dead_letter_make(queue *from, const message *m, const dead_letter *d);
// NULL for a message that is not a dead letter.
message *dead_letter_revive(broker *b, const message *m);
