#include "broker/walk.h"

#include "broker/commit/commit.h"
#include "broker/delivery/batch.h"
#include "broker/delivery/flight.h"
#include "broker/health.h"
#include "broker/queues/catalog.h"
#include "broker/queues/loader.h"
#include "message/dead_letter.h"

#define STEP_CLAIMS 64
#define STEP_BYTES ((size_t)4 << 20)
#define KEYS_END LANE_START(2 * LANE_COUNT)

int walk_compare_ids(const void *left, const void *right) {
    const bytes *a = left, *b = right;
    return a->len != b->len ? (a->len > b->len) - (a->len < b->len)
                            : memcmp(a->ptr, b->ptr, a->len);
}

static bool listed(const walk *w, bytes id) {
    return id.ptr && bsearch(&id, w->ids, w->id_count, sizeof id, walk_compare_ids);
}

bool walk_wants(const walk *w, const message *m, unsigned attempts) {
    if (w->selector && !selector_matches(w->selector, m, attempts + 1))
        return false;
    if (!w->ids)
        return true;
    char text[MESSAGE_ID_SIZE];
    return listed(w, message_id_text(m, text)) || listed(w, message_letter_id_text(m, text));
}

static bool wanted(const walk *w, const claim *c, unsigned slot) {
    const message *m = c->segment->messages[slot];
    return m && walk_wants(w, m, claim_attempts(c, slot));
}

// Takes the successor.
static void replace(const walk *w, claim *c, unsigned slot, message *successor) {
    if (w->dry) {
        free(successor);
        return;
    }
    flight *fl = flight_begin(c, slot, NULL);
    flight_output(c->queue->broker, (output){.message = successor, .cause = fl});
    flight_finish(fl, FATE_REMOVE);
}

// A dead letter whose subscription or temporary queue is gone has nowhere to go, and stays.
static bool revive(const walk *w, claim *c, unsigned slot, draft *d) {
    broker *b = c->queue->broker;
    const message *m = c->segment->messages[slot];
    bytes origin = message_field(m, FIELD_ORIGIN);
    destination_kind kind = destination_kind_of(origin);
    if ((kind == DESTINATION_SUBSCRIPTION || kind == DESTINATION_TEMPORARY) &&
        !catalog_find(b, origin))
        return false;
    message *revived = dead_letter_revive(d, m);
    if (!revived)
        return false;
    replace(w, c, slot, revived);
    return true;
}

static bool act(const walk *w, claim *c, unsigned slot, draft *d) {
    const message *m = c->segment->messages[slot];
    if (w->action == WALK_BROWSE) {
        w->visit(w->user, m, claim_attempts(c, slot), claim_state(c, slot));
        return true;
    }
    if (!(claim_untaken(c) & BIT(slot)) ||
        (w->action == WALK_HAND_BACK && !message_has(m, FIELD_SOURCE)))
        return false;
    if (w->action == WALK_RETRY)
        return revive(w, c, slot, d);
    if (w->action == WALK_MOVE)
        replace(w, c, slot, draft_readdress(d, m, w->target));
    else if (!w->dry)
        flight_finish(flight_begin(c, slot, NULL),
                      w->action == WALK_HAND_BACK ? FATE_FORGET : FATE_REMOVE);
    return true;
}

static void walk_claim(walk *w, claim *c, draft *d) {
    flight_set_aside_damaged(c);
    uint64_t slots = claim_present(c) & (c->due_ms ? ALL_SLOTS : ~c->segment->damaged);
    if (c->key == KEY_OF(w->next_place))
        slots &= ALL_SLOTS << SLOT_OF(w->next_place);
    for (; slots && w->matched < w->limit; slots &= slots - 1)
        w->matched += wanted(w, c, FIRST_SLOT(slots)) && act(w, c, FIRST_SLOT(slots), d);
    w->next_place = slots ? PLACE(c->key, FIRST_SLOT(slots)) : PLACE(c->key + 1, 0);
}

static bool walk_queue(broker *b, walk *w, draft *d, fault *f) {
    queue *q = catalog_find(b, w->queue);
    if (!q)
        return fault_set(f, FAULT_NOT_FOUND, "there is no %.*s", BYTES_QUOTE(w->queue));
    if (!w->last_position)
        w->last_position = q->last_position;
    size_t bytes_read = 0;
    w->finished = false;
    for (int claims = 0;
         claims < STEP_CLAIMS && bytes_read < STEP_BYTES && w->matched < w->limit && !w->finished;
         claims++) {
        claim *c;
        if (!loader_find(q, KEY_OF(w->next_place), KEYS_END, LOAD_ON_READER, &c))
            return health_works(b, f);
        w->finished = !c || q->dropped;
        if (!w->finished && w->action != WALK_BROWSE)
            batch_give_back_all(q);
        if (!w->finished && (c->key & POSITION_MASK) > w->last_position)
            w->next_place = PLACE(LANE_START(LANE_OF(c->key) + 1), 0);
        else if (!w->finished)
            walk_claim(w, c, d);
        if (c) {
            bytes_read += c->segment->size;
            claim_unpin(c);
        }
    }
    return true;
}

bool walk_step(broker *b, walk *w, fault *f) {
    // Holding the writer keeps delayed claims from moving to their lanes under the walk.
    bool changes = w->action != WALK_BROWSE && !w->dry;
    draft d = {0};
    w->matched = 0;
    if (changes)
        store_acquire(b->store);
    broker_lock(b);
    bool walked = walk_queue(b, w, &d, f);
    broker_unlock(b);
    if (changes) {
        walked = (w->matched == 0 || commit_now(b, f)) && walked;
        store_release(b->store);
    }
    draft_free(&d);
    return walked;
}
