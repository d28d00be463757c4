// A segment: up to 64 messages that are stored as one blob. In the blob each slot is a whole
// message, or eight zero bytes for one that was finished before it had to be stored.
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
// Takes the blob. NULL if it is malformed, or lacks one of the `needed` slots.
segment *segment_decode(int64_t id, char *blob, size_t size, uint64_t needed);
// Reads and decodes the run's segment. False if the read fails; `*out` is NULL if it is damaged.
bool segment_read(ledger *l, const ledger_run *row, segment **out, fault *f);
// Returns the blob of the wanted slots, which may be in `scratch`.
bytes segment_encode(const segment *s, buffer *scratch);
void segment_release(segment *s);
// Gives the slot the scan at this index of `p`, if there is one.
void segment_add_scan(segment *s, unsigned slot, prescan *p, size_t index);

static inline json_packed *segment_scan_of(const segment *s, unsigned slot) {
    return s->scans ? s->scans[slot] : NULL;
}
