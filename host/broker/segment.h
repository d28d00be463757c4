// A segment: up to 64 messages that are stored in one row. Those that were finished before they had
// to be stored are left out.
#pragma once

#include "broker/prescan.h"
#include "store/ledger.h"

#define SEGMENT_SLOTS 64
// A message starts a new segment rather than take one past this size.
#define SEGMENT_BYTES ((size_t)96 << 10)

typedef struct segment {
    int64_t id;
    unsigned references;
    unsigned count;
    size_t size;
    int64_t due_ms;            // when its messages' delay ends, on the steady clock; 0 for none
    uint64_t wanted;           // the slots that the commit in progress stores
    uint64_t damaged;          // the slots that were read back unsound, and hold stand-ins
    bool charged;              // some of its messages have a FIELD_QUOTA
    bool owned;                // not all of its messages are on loan
    unsigned postponements;    // how many commits have left it for the next
    bool postponed;            // the commit in progress does
    struct segment **open_at;  // what points at it while it takes more messages
    char *blob;                // owns the messages of a decoded segment; otherwise each owns itself
    json_packed **scans;       // by slot, once any body has one
    ARRAY(prescan *) prescans; // what those point into
    message *messages[SEGMENT_SLOTS];
} segment;

// Both constructors return one reference.
segment *segment_new(int64_t id);
// Copies the `needed` slots' messages. One that is damaged gets a stand-in, whose body is what lay
// in its place.
segment *segment_decode(stored_segment stored, uint64_t needed);
// Reads and decodes the run's segment. NULL if the read fails.
segment *segment_read(ledger *l, const ledger_run *row, fault *f);
// The wanted slots as they are stored, which may be in the two buffers.
stored_segment segment_encode(const segment *s, buffer *slots, buffer *messages);
void segment_release(segment *s);
// Gives the slot the scan at this index of `p`, if there is one.
void segment_add_scan(segment *s, unsigned slot, prescan *p, size_t index);

static inline json_packed *segment_scan_of(const segment *s, unsigned slot) {
    return s->scans ? s->scans[slot] : NULL;
}
