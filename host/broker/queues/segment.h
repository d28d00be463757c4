// A segment: up to 64 messages that are stored in one row. Those that were finished before they had
// to be stored are left out.
#pragma once

#include "broker/queues/prepared.h"
#include "store/queue_tables.h"

#define SEGMENT_SLOTS 64
#define BIT(slot) (UINT64_C(1) << (slot))
#define ALL_SLOTS UINT64_MAX
#define FIRST_SLOT(bits) ((unsigned)__builtin_ctzll(bits))
// A message starts a new segment rather than take one past this size.
#define SEGMENT_BYTES ((size_t)96 << 10)

typedef struct segment {
    int64_t id;
    unsigned references;
    unsigned count;
    size_t size;              // of its messages in memory
    size_t shrunk_size;       // on disk, once it has been written again smaller
    int64_t due_ms;           // when its messages' delay ends, on the steady clock; 0 for none
    uint64_t wanted;          // the slots that the commit in progress stores
    uint64_t damaged;         // the slots that were read back unsound, and hold stand-ins
    bool charged;             // some of its messages have a FIELD_QUOTA
    bool owned;               // not all of its messages are on loan
    unsigned postponements;   // how many commits have left it for the next
    bool postponed;           // the commit in progress does
    struct segment **open_at; // what points at it while it takes more messages
    char *blob;               // owns the messages of a decoded segment; otherwise each owns itself
    void **prepared;          // by slot, once any body is
    ARRAY(prepared_bodies *) preparations; // what those point into
    message *messages[SEGMENT_SLOTS];
} segment;

// Both constructors return one reference.
segment *segment_new(int64_t id);
// Copies the `needed` slots' messages. One that is damaged gets a stand-in, whose body is what lay
// in its place.
segment *segment_decode(stored_segment stored, uint64_t needed);
// Reads and decodes the claim's segment. NULL if the read fails.
segment *segment_read(queue_tables *tables, const claim_row *row, fault *f);
// The wanted slots as they are stored, which may be in the two buffers.
stored_segment segment_encode(const segment *s, buffer *slots, buffer *messages);
void segment_release(segment *s);
// Gives the slot the body at this index of `p`, if it is there.
void segment_add_prepared(segment *s, unsigned slot, prepared_bodies *p, size_t index);

static inline void *segment_prepared(const segment *s, unsigned slot) {
    return s->prepared ? s->prepared[slot] : NULL;
}
