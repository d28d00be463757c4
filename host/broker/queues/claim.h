// A claim is one queue's hold on some of a segment's messages. This is a resident one, with the
// state of each of its slots.
#pragma once

#include "broker/queues/queue.h"
#include "store/dedup.h"

// What a message's retry row says.
typedef struct {
    unsigned attempts;
    int64_t due_ms, group, holder;
} retry_note;

typedef enum {
    CLAIM_FRESH,
    CLAIM_WRITING, // by the commit in progress
    CLAIM_STORED,
    CLAIM_VOID, // its commit failed, and only messages in flight keep it resident
} claim_storage;

struct claim {
    queue *queue;
    int64_t key, due_ms, segment_id;
    claim_storage storage;
    bool changed;                 // by a commit, since it became resident
    uint64_t slots[STATE_ABSENT]; // those in each state
    uint64_t noted;               // those that have a retry row
    retry_note *notes;            // by slot, once any is noted

    // A claim that only a few copied messages keep resident lets go of its segment, and is then
    // thin.
    segment *segment;
    unsigned readers; // pins that need the segment
    unsigned copies;  // pins that do not
    size_t copied_bytes;
    unsigned remote_pins; // those of `readers` that are remote consumers',
    size_t remote_bytes;  // and what they are charged for the segment
    int64_t oldest_ms;    // these two are what a thin claim's row needs
    int64_t *expiries_ms; // by slot, or NULL if none expires

    uint64_t identified; // the slots that claim_identity has worked out
    dedup_key *identities;
};

// Makes it resident, with no messages yet and one pin. It takes the reference to the segment.
claim *claim_new(queue *q, int64_t key, segment *s);
// The first resident one with a key from `first` up to but not including `end`, or NULL.
claim *claim_resident(const queue *q, int64_t first, int64_t end);
// It must not be thin.
void claim_pin(claim *c);
void claim_unpin(claim *c);
// A pin for one who needs only this slot's message, and gets a copy.
message *claim_pin_copy(claim *c, unsigned slot);
void claim_unpin_copy(claim *c, message *copy);
// The queue's row with this key is not what it was: see claim_search.
void claim_note_change(queue *q, int64_t key);

// Asserts that they are in the first state, and that the move is a legal one.
void claim_move(claim *c, uint64_t slots, message_state from, message_state to);
message_state claim_state(const claim *c, unsigned slot);
// The state of the slot's message when nobody has it.
message_state claim_resting_state(const claim *c, unsigned slot);
// The slots that no commit has finished, and those of them that nobody has taken.
uint64_t claim_present(const claim *c);
uint64_t claim_untaken(const claim *c);

void claim_set_note(claim *c, unsigned slot, retry_note note);
unsigned claim_attempts(const claim *c, unsigned slot);
bool claim_redelivered(const claim *c, unsigned slot);
// What dedup knows a lent message by. The message must have a FIELD_IDENTITY.
dedup_key *claim_identity(claim *c, unsigned slot);
// Its row, once the commit in progress is done.
claim_row claim_next_row(const claim *c);

// On the steady clock, or 0.
static inline int64_t message_expiry_ms(const message *m) {
    int64_t steady_ms = m->expiration_ms + m->skew_ms;
    return !m->expiration_ms ? 0 : steady_ms > 0 ? steady_ms : 1;
}
