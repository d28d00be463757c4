#include "broker/queues/claim.h"

#include "broker/agenda.h"

#include <assert.h>

// A claim thins when its copies are this small a part of its segment: as its last reader leaves,
// and as they are settled. The second comes after a commit has had its chance to shrink the
// segment.
#define THIN_ON_LEAVING 2
#define THIN_ON_SETTLING 16

#define TO(state) (1U << STATE_##state)
#define TO_REST (TO(WAITING) | TO(DELAYED) | TO(RETRYING))

// A move to STATE_ABSENT from any but STATE_FINISHING is that of a void claim.
static const unsigned legal_moves[] = {
    [STATE_ABSENT] = TO_REST,
    [STATE_WAITING] = TO(IN_FLIGHT) | TO(ABSENT),
    [STATE_DELAYED] = TO(IN_FLIGHT) | TO(ABSENT),
    [STATE_RETRYING] = TO(WAITING) | TO(IN_FLIGHT),
    [STATE_IN_FLIGHT] = TO(SETTLED) | TO(WAITING) | TO(ABSENT),
    [STATE_SETTLED] = TO(FINISHING) | TO_REST | TO(ABSENT),
    [STATE_FINISHING] = TO(ABSENT) | TO_REST,
};

uint64_t claim_untaken(const claim *c) {
    return c->slots[STATE_WAITING] | c->slots[STATE_DELAYED] | c->slots[STATE_RETRYING];
}

static uint64_t taken(const claim *c) {
    return c->slots[STATE_IN_FLIGHT] | c->slots[STATE_SETTLED] | c->slots[STATE_FINISHING];
}

uint64_t claim_present(const claim *c) {
    return c->storage == CLAIM_VOID ? 0 : claim_untaken(c) | taken(c);
}

void claim_move(claim *c, uint64_t slots, message_state from, message_state to) {
    assert(legal_moves[from] >> to & 1);
    assert(to != STATE_ABSENT || from == STATE_FINISHING || c->storage == CLAIM_VOID);
    if (from == STATE_ABSENT) {
        assert(!((claim_untaken(c) | taken(c)) & slots));
    } else {
        assert((c->slots[from] & slots) == slots);
        c->slots[from] &= ~slots;
    }
    if (to != STATE_ABSENT)
        c->slots[to] |= slots;
}

message_state claim_state(const claim *c, unsigned slot) {
    message_state state = 0;
    while (state < STATE_ABSENT && !(c->slots[state] & BIT(slot)))
        state++;
    return state;
}

message_state claim_resting_state(const claim *c, unsigned slot) {
    if (c->storage == CLAIM_VOID)
        return STATE_ABSENT;
    if (c->noted & BIT(slot) && c->notes[slot].due_ms > agenda_horizon_ms(c->queue->broker))
        return STATE_RETRYING;
    return c->due_ms ? STATE_DELAYED : STATE_WAITING;
}

// The index of the first resident claim at or after the key.
static size_t lower_bound(const queue *q, int64_t key) {
    size_t low = 0, high = q->claims.count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (q->claims.items[middle]->key < key)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

claim *claim_new(queue *q, int64_t key, segment *s) {
    claim *c = NEW(claim);
    *c = (claim){.queue = q, .key = key, .segment_id = s->id, .segment = s, .readers = 1};
    size_t index = lower_bound(q, key);
    ARRAY_INSERT(q->claims, index, c);
    return c;
}

claim *claim_resident(const queue *q, int64_t first, int64_t end) {
    size_t index = lower_bound(q, first);
    claim *c = index < q->claims.count ? q->claims.items[index] : NULL;
    return c && c->key < end ? c : NULL;
}

void claim_note_change(queue *q, int64_t key) {
    for (claim_search *s = q->searches; s; s = s->next)
        if (key >= s->first && key < s->lowest_changed)
            s->lowest_changed = key;
}

static void evict(claim *c) {
    queue *q = c->queue;
    assert(!taken(c));
    if (c->changed)
        claim_note_change(q, c->key);
    size_t index = lower_bound(q, c->key);
    ARRAY_REMOVE(q->claims, index);
    if (c->segment)
        segment_release(c->segment);
    free(c->notes);
    free(c->identities);
    free(c->expiries_ms);
    free(c);
}

static void thin(claim *c) {
    c->oldest_ms = claim_next_row(c).oldest_ms;
    for (uint64_t slots = claim_present(c); slots; slots &= slots - 1) {
        const message *m = c->segment->messages[FIRST_SLOT(slots)];
        if (!m || !m->expiration_ms)
            continue;
        if (!c->expiries_ms)
            c->expiries_ms = memory_zeroed(SEGMENT_SLOTS * sizeof *c->expiries_ms);
        c->expiries_ms[FIRST_SLOT(slots)] = message_expiry_ms(m);
    }
    segment_release(c->segment);
    c->segment = NULL;
}

static void let_go(claim *c, size_t thin_factor) {
    if (c->readers)
        return;
    if (!c->copies)
        evict(c);
    else if (c->segment && c->copied_bytes * thin_factor < c->segment->size)
        thin(c);
}

void claim_pin(claim *c) {
    assert(c->segment);
    c->readers++;
}

void claim_unpin(claim *c) {
    c->readers--;
    let_go(c, THIN_ON_LEAVING);
}

message *claim_pin_copy(claim *c, unsigned slot) {
    const message *m = c->segment->messages[slot];
    assert(c->storage == CLAIM_STORED);
    c->copies++;
    c->copied_bytes += m->size;
    return memcpy(memory_alloc(m->size), m, m->size);
}

void claim_unpin_copy(claim *c, message *copy) {
    c->copies--;
    c->copied_bytes -= copy->size;
    free(copy);
    let_go(c, THIN_ON_SETTLING);
}

void claim_set_note(claim *c, unsigned slot, retry_note note) {
    if (!c->notes)
        c->notes = memory_zeroed(SEGMENT_SLOTS * sizeof *c->notes);
    c->notes[slot] = note;
    c->noted |= BIT(slot);
}

unsigned claim_attempts(const claim *c, unsigned slot) {
    return c->noted & BIT(slot) ? c->notes[slot].attempts : 0;
}

// A retry row with no attempt and no time is that of a message that was seen and returned.
bool claim_redelivered(const claim *c, unsigned slot) {
    return c->noted & BIT(slot) && (c->notes[slot].attempts || !c->notes[slot].due_ms);
}

dedup_key *claim_identity(claim *c, unsigned slot) {
    if (!c->identities)
        c->identities = memory_alloc(SEGMENT_SLOTS * sizeof *c->identities);
    // The whole claim at once, so that the cache misses of its lookups overlap.
    uint64_t left = (claim_untaken(c) | taken(c)) & ~c->identified;
    c->identified |= left;
    for (; left; left &= left - 1) {
        bytes identity = message_field(c->segment->messages[FIRST_SLOT(left)], FIELD_IDENTITY);
        c->identities[FIRST_SLOT(left)] =
            dedup_prepare(c->queue->broker->dedup, queue_name(c->queue), identity);
    }
    return &c->identities[slot];
}

static int64_t expiry_of(const claim *c, unsigned slot) {
    if (c->segment)
        return message_expiry_ms(c->segment->messages[slot]);
    return c->expiries_ms ? c->expiries_ms[slot] : 0;
}

claim_row claim_next_row(const claim *c) {
    claim_row row = {c->queue->id,  c->key,
                     c->segment_id, claim_present(c) & ~c->slots[STATE_FINISHING],
                     c->oldest_ms,  .due_ms = c->due_ms};
    if (row.present && c->segment)
        row.oldest_ms = c->segment->messages[FIRST_SLOT(row.present)]->delivery_time_ms;
    for (uint64_t left = row.present; left; left &= left - 1) {
        int64_t expires_ms = expiry_of(c, FIRST_SLOT(left));
        if (expires_ms && (!row.expires_ms || expires_ms < row.expires_ms))
            row.expires_ms = expires_ms;
    }
    return row;
}
