#include "broker/scan.h"

#include "broker/commit.h"
#include "broker/flight.h"
#include "broker/queue.h"
#include "broker/run.h"
#include "message/dead_letter.h"

#define STEP_RUNS 64
#define STEP_BYTES ((size_t)4 << 20)
#define KEYS_END LANE_START(2 * LANE_COUNT)

int scan_compare_ids(const void *left, const void *right) {
    const bytes *a = left, *b = right;
    return a->len != b->len ? (a->len > b->len) - (a->len < b->len)
                            : memcmp(a->ptr, b->ptr, a->len);
}

static bool listed(const scan *s, bytes id) {
    return id.ptr && bsearch(&id, s->ids, s->id_count, sizeof id, scan_compare_ids);
}

static bool wanted(const scan *s, const run *r, unsigned slot) {
    const message *m = r->segment->messages[slot];
    if (s->selector && !selector_matches(s->selector, m, run_attempts(r, slot) + 1))
        return false;
    if (!s->ids)
        return true;
    char text[MESSAGE_ID_SIZE];
    return listed(s, message_id_text(m, text)) || listed(s, message_letter_id_text(m, text));
}

static message_state state_of(const run *r, unsigned slot) {
    if (r->taken & BIT(slot))
        return STATE_IN_FLIGHT;
    if (r->waiting & BIT(slot))
        return STATE_RETRYING;
    return r->due_ms ? STATE_DELAYED : STATE_WAITING;
}

// A dead letter whose subscription or temporary queue is gone has nowhere to go, and stays.
static bool revive(const scan *s, run *r, unsigned slot) {
    broker *b = r->queue->broker;
    const message *m = r->segment->messages[slot];
    bytes origin = message_field(m, FIELD_ORIGIN);
    destination_kind kind = destination_kind_of(origin);
    if ((kind == DESTINATION_SUBSCRIPTION || kind == DESTINATION_TEMPORARY) &&
        !queue_find(b, origin))
        return false;
    message *revived = dead_letter_revive(&b->draft, m);
    if (!revived)
        return false;
    if (s->dry) {
        free(revived);
        return true;
    }
    flight *fl = flight_begin(r, slot, NULL);
    flight_output(b, fl, revived, true);
    flight_finish(fl, FATE_REMOVE);
    return true;
}

static bool act(const scan *s, run *r, unsigned slot) {
    const message *m = r->segment->messages[slot];
    if (s->action == SCAN_BROWSE) {
        s->visit(s->user, m, run_attempts(r, slot), state_of(r, slot));
        return true;
    }
    if (r->taken & BIT(slot) || (s->action == SCAN_RECALL && !message_has(m, FIELD_SOURCE)))
        return false;
    if (s->action == SCAN_RETRY)
        return revive(s, r, slot);
    if (!s->dry)
        flight_finish(flight_begin(r, slot, NULL),
                      s->action == SCAN_RECALL ? FATE_FORGET : FATE_REMOVE);
    return true;
}

static void scan_run(scan *s, run *r) {
    flight_set_aside_damaged(r);
    uint64_t slots = r->present & ~r->segment->damaged;
    if (r->key == KEY_OF(s->next_place))
        slots &= ALL_SLOTS << SLOT_OF(s->next_place);
    for (; slots && s->matched < s->limit; slots &= slots - 1)
        s->matched += wanted(s, r, FIRST_SLOT(slots)) && act(s, r, FIRST_SLOT(slots));
    s->next_place = slots ? PLACE(r->key, FIRST_SLOT(slots)) : PLACE(r->key + 1, 0);
}

static bool walk(broker *b, scan *s, fault *f) {
    queue *q = queue_find(b, s->queue);
    if (!q)
        return fault_set(f, FAULT_NOT_FOUND, "there is no %.*s", BYTES_QUOTE(s->queue));
    if (!s->last_position)
        s->last_position = q->last_position;
    size_t bytes_read = 0;
    for (int runs = 0; runs < STEP_RUNS && bytes_read < STEP_BYTES && s->matched < s->limit;
         runs++) {
        run *r;
        if (!run_find(q, KEY_OF(s->next_place), KEYS_END, &r)) {
            *f = b->stall_cause;
            return false;
        }
        s->finished = !r;
        if (!r)
            break;
        if ((r->key & POSITION_MASK) > s->last_position)
            s->next_place = PLACE(LANE_START(LANE_OF(r->key) + 1), 0);
        else
            scan_run(s, r);
        bytes_read += r->segment->size;
        run_unpin(r);
    }
    return true;
}

bool scan_step(broker *b, scan *s, fault *f) {
    // Holding the writer keeps delayed runs from moving to their lanes under the scan.
    bool changes = s->action != SCAN_BROWSE && !s->dry;
    s->matched = 0;
    if (changes)
        store_acquire(b->store);
    broker_lock(b);
    bool walked = walk(b, s, f);
    broker_unlock(b);
    if (changes) {
        walked = (s->matched == 0 || commit_now(b, f)) && walked;
        store_release(b->store);
    }
    return walked;
}
