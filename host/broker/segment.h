// A segment: up to 64 messages that are stored as one blob. In the blob each slot is a whole
// message, or eight zero bytes for one that was finished before it had to be stored.
#pragma once

#include "base/buffer.h"
#include "message/message.h"

#define SEGMENT_SLOTS 64
// A message starts a new segment rather than take one past this size.
#define SEGMENT_BYTES ((size_t)96 << 10)

typedef struct segment {
    int64_t id;
    unsigned references;
    unsigned count;
    size_t size;
    int64_t due_ms;           // when its messages' delay ends, on the steady clock; 0 for none
    uint64_t wanted;          // the slots that the commit in progress stores
    bool owned;               // not all of its messages are on loan
    unsigned postponements;   // how many commits have left it for the next
    bool postponed;           // the commit in progress does
    struct segment **open_at; // what points at it while it takes more messages
    char *blob;               // owns the messages of a decoded segment; otherwise each owns itself
    message *messages[SEGMENT_SLOTS];
} segment;

// Both constructors return one reference.
segment *segment_new(int64_t id);
// Takes the blob. NULL if it is malformed, or lacks one of the `needed` slots.
segment *segment_decode(int64_t id, char *blob, size_t size, uint64_t needed);
// Returns the blob of the wanted slots, which may be in `scratch`.
bytes segment_encode(const segment *s, buffer *scratch);
void segment_release(segment *s);
