// The scratch sets hold places by group. A cursor's own are the messages that it has parked until
// their group is free. A queue's, under its id negated, are the retries that hold something back.
#include "broker/delivery/cursor.h"

#include "broker/agenda.h"
#include "broker/queues/loader.h"
#include "broker/queues/read_ahead.h"
#include "store/scratch.h"

#include <assert.h>

// A cursor that is offered more than this without being read goes back and reads the lane again.
#define OFFERS_MAX 8192
#define DEFERRED_MAX 32768
#define READ_COST 16
#define PREFETCH_BYTES 512
#define READ_AHEAD_BYTES_MIN 4096

cursor *cursor_open(queue *q, const char *selector_text, selector *compiled, bool remote,
                    bool own) {
    outlet *o = outlet_of(q);
    for (cursor *k = o->cursors; k && !own; k = k->sibling) {
        if (k->remote == remote && !k->siding &&
            bytes_equal(bytes_of(k->selector_text), bytes_of(selector_text))) {
            selector_free(compiled);
            return k;
        }
    }
    cursor *k = NEW(cursor);
    *k = (cursor){.queue = q,
                  .id = scratch_new_owner(q->broker->scratch),
                  .selector_text = memory_text(bytes_of(selector_text)),
                  .selector = compiled,
                  .remote = remote,
                  .unread = (1U << LANE_COUNT) - 1};
    for (int lane = 0; lane < LANE_COUNT; lane++)
        k->next[lane] = LANE_START(lane);
    DL_APPEND2(o->cursors, k, prev, sibling);
    o->unmatched = (unmatched_tally){.asked = o->unmatched.asked};
    return k;
}

static void rewind_past(cursor *k, offer_list *list) {
    for (offer *o = list->items; o < list->items + list->count; o++) {
        int lane = LANE_OF(o->key);
        if (o->key < k->next[lane])
            k->next[lane] = o->key;
        k->unread |= 1U << lane;
        if (o->claim)
            claim_unpin(o->claim);
    }
    list->count = 0;
}

static void visit(cursor *k, claim *c) {
    if (k->visited)
        claim_unpin(k->visited);
    k->visited = c;
}

void cursor_close(cursor *k) {
    outlet *o = k->queue->outlet;
    assert(!k->loading);
    rewind_past(k, &k->offers);
    rewind_past(k, &k->deferred);
    visit(k, NULL);
    if (k->parked)
        scratch_discard(k->queue->broker->scratch, k->id);
    DL_DELETE2(o->cursors, k, prev, sibling);
    o->unmatched = (unmatched_tally){.asked = o->unmatched.asked};
    selector_free(k->selector);
    free(k->selector_text);
    free(k->offers.items);
    free(k->deferred.items);
    free(k->released.items);
    siding_free(k->siding);
    free(k);
}

void cursor_forget_queue(queue *q) {
    assert(!outlet_cursors(q));
    if (q->saved.retrying)
        scratch_discard(q->broker->scratch, -q->id);
    free(q->outlet);
    q->outlet = NULL;
}

void cursor_wake_consumer(consumer *c) {
    if (!c->armed)
        return;
    c->armed = false;
    c->cursor->armed--;
    c->ready(c->user);
}

static void wake(cursor *k) {
    for (consumer *c = k->consumers; c && k->armed; c = c->next)
        cursor_wake_consumer(c);
}

static void offer_to(cursor *k, int64_t key, uint64_t slots) {
    if (k->offers.count >= OFFERS_MAX)
        rewind_past(k, &k->offers);
    if (key >= k->next[LANE_OF(key)]) {
        k->unread |= 1U << LANE_OF(key);
    } else {
        size_t low = 0, high = k->offers.count;
        while (low < high) {
            size_t middle = (low + high) / 2;
            if (k->offers.items[middle].key < key)
                low = middle + 1;
            else
                high = middle;
        }
        if (low < k->offers.count && k->offers.items[low].key == key)
            k->offers.items[low].slots |= slots;
        else
            ARRAY_INSERT(k->offers, low, (offer){key, slots, NULL});
    }
    wake(k);
}

void cursor_offer(queue *q, int64_t key, uint64_t slots) {
    for (cursor *k = outlet_cursors(q); k && LANE_OF(key) < LANE_COUNT; k = k->sibling)
        offer_to(k, key, slots);
}

void cursor_end_deferrals(queue *q) {
    for (cursor *k = outlet_cursors(q); k; k = k->sibling) {
        while (k->deferred.count) {
            offer last = k->deferred.items[--k->deferred.count];
            offer_to(k, last.key, last.slots);
            if (last.claim)
                claim_unpin(last.claim);
        }
    }
}

void cursor_wake(queue *q) {
    for (cursor *k = outlet_cursors(q); k; k = k->sibling)
        wake(k);
}

void cursor_forget_message(queue *q, const message *m, int64_t group, int64_t place) {
    for (cursor *k = outlet_cursors(q); k; k = k->sibling) {
        if (group && k->parked)
            k->parked -= scratch_remove(q->broker->scratch, k->id, group, place);
        if (!k->siding || !siding_count(k->siding))
            continue;
        if (siding_is_full(k->siding))
            wake(k);
        siding_remove(k->siding, siding_key(k->siding, m), place);
    }
}

static int64_t first_parked(const cursor *k, int64_t group) {
    return k->parked ? scratch_first(k->queue->broker->scratch, k->id, group) : -1;
}

void cursor_advance_group(queue *q, int64_t group) {
    for (cursor *k = outlet_cursors(q); k; k = k->sibling) {
        int64_t place = first_parked(k, group);
        if (place >= 0)
            offer_to(k, KEY_OF(place), BIT(SLOT_OF(place)));
    }
}

void cursor_hold(queue *q, int64_t group, int64_t holder, int64_t place) {
    if (group)
        scratch_add(q->broker->scratch, -q->id, group, place);
    if (holder)
        scratch_add(q->broker->scratch, -q->id, holder, place);
}

void cursor_release(queue *q, int64_t group, int64_t holder, int64_t place) {
    if (group && scratch_remove(q->broker->scratch, -q->id, group, place))
        cursor_advance_group(q, group);
    if (!holder || !scratch_remove(q->broker->scratch, -q->id, holder, place))
        return;
    for (cursor *k = outlet_cursors(q); k; k = k->sibling) {
        if (k->siding)
            ARRAY_PUSH(k->released, holder);
        wake(k);
    }
}

bool cursor_held(queue *q, int64_t name) {
    return scratch_first(q->broker->scratch, -q->id, name) >= 0;
}

static bool may_follow(const flight *busy, const claim *c, unsigned slot, uint64_t train) {
    return train && busy->train == train &&
           (!busy->batch || busy->consumer->is_for_batch(busy->batch, c, slot));
}

// A retry that is deferred is parked too, and so is a message that is set aside, which keeps the
// rest of its group behind it.
static bool group_blocked(const cursor *k, int64_t group, const flight *busy, const claim *c,
                          unsigned slot, uint64_t train) {
    int64_t place = PLACE(c->key, slot);
    if ((busy && !may_follow(busy, c, slot, train)) || cursor_held(k->queue, group))
        return true;
    int64_t first = busy || k->deferred.count || k->siding ? first_parked(k, group) : -1;
    return first >= 0 && first < place;
}

static void defer(cursor *k, int64_t key, unsigned slot) {
    size_t index = k->deferred.count;
    while (index > 0 && LANE_OF(k->deferred.items[index - 1].key) > LANE_OF(key))
        index--;
    if (index > 0 && k->deferred.items[index - 1].key == key)
        k->deferred.items[index - 1].slots |= BIT(slot);
    else
        ARRAY_INSERT(k->deferred, index, (offer){key, BIT(slot), NULL});
}

static void park(cursor *k, int64_t group, int64_t place) {
    if (group)
        k->parked += scratch_add(k->queue->broker->scratch, k->id, group, place);
}

void cursor_set_aside(cursor *k, int64_t key, const claim *c, unsigned slot) {
    siding_add(k->siding, key, PLACE(c->key, slot));
    park(k, group_hash(c->segment->messages[slot]), PLACE(c->key, slot));
}

// Whether the cursor may take the message now. One that it wants later is remembered.
static bool eligible(cursor *k, claim *c, unsigned slot, bool deferring, uint64_t train) {
    const message *m = c->segment->messages[slot];
    if (c->segment->damaged & BIT(slot))
        return true; // to be set aside
    if (k->selector && !selector_matches_delivery(k->selector, m, claim_attempts(c, slot) + 1,
                                                  claim_redelivered(c, slot)))
        return false;
    int64_t group = group_hash(m), place = PLACE(c->key, slot);
    flight *busy = NULL;
    if (group)
        HASH_FIND(by_group, k->queue->outlet->busy_groups, &group, sizeof group, busy);
    bool blocked = group && group_blocked(k, group, busy, c, slot, train);
    // One that follows a message in flight is not deferred, since that one may yet come back.
    if (!blocked && !(deferring && !busy && c->noted & BIT(slot)))
        return true;
    if (!blocked)
        defer(k, c->key, slot);
    park(k, group, place);
    return false;
}

// Reading ahead pays only where most messages are decoded. A small segment costs more to hand over
// than to read, and a single large message would be held twice.
static void guide_read_ahead(cursor *k, const claim *c) {
    const queue *q = k->queue;
    const segment *s = c->segment;
    if (k->decoded * 2 > k->offered && s->blob && s->size >= READ_AHEAD_BYTES_MIN &&
        s->size <= SEGMENT_BYTES)
        read_ahead_follow(
            q->broker->read_ahead,
            (claim_range){k->id, q->id, c->key + 1, q->last_stored[LANE_OF(c->key)] + 1});
    k->offered = (unsigned)__builtin_popcountll(claim_present(c));
    k->decoded = 0;
}

void cursor_end_loading(cursor *k) {
    k->loading = false;
    wake(k);
}

// While it reads, offers may come, but no other consumer moves the cursor.
static bool load(cursor *k, int64_t first, int64_t end, claim **found) {
    if (loader_find_resident(k->queue, first, end, found))
        return true;
    // A remote consumer reads on the network's thread, where it would keep handlers waiting.
    k->loading = true;
    bool read =
        loader_find(k->queue, first, end, k->remote ? LOAD_ON_READER : LOAD_ON_WRITER, found);
    cursor_end_loading(k);
    return read;
}

// Makes the lane's next claim an offer.
static bool read_on(cursor *k, int lane) {
    int64_t first = k->next[lane];
    claim *c;
    if (!load(k, first, LANE_START(lane + 1), &c))
        return false;
    if (k->next[lane] != first) {
        if (c)
            claim_unpin(c); // it was rewound meanwhile
    } else if (c) {
        size_t index = 0;
        while (index < k->offers.count && k->offers.items[index].key < c->key)
            index++;
        ARRAY_INSERT(k->offers, index, (offer){c->key, ALL_SLOTS, c});
        k->next[lane] = c->key + 1;
        guide_read_ahead(k, c);
    } else {
        k->unread &= ~(1U << lane);
    }
    return true;
}

// Pins the claim of the list's first offer, or removes the offer if that claim is gone.
static bool open_offer(cursor *k, offer_list *list) {
    int64_t key = list->items[0].key;
    claim *c;
    if (!load(k, key, key + 1, &c))
        return false;
    size_t index = 0;
    while (index < list->count && list->items[index].key != key)
        index++;
    if (index < list->count && c)
        list->items[index].claim = c;
    else if (index < list->count)
        ARRAY_REMOVE(*list, index);
    else if (c)
        claim_unpin(c);
    return true;
}

// It was written on another core, and can cross over while the one before it is handled.
static void prefetch(const segment *s, unsigned slot) {
    const char *m = (const char *)s->messages[slot], *prepared = segment_prepared(s, slot);
    __builtin_prefetch(m);
    __builtin_prefetch(m + CACHE_LINE_BYTES);
    memory_prefetch(prepared ? prepared : m + CACHE_LINE_BYTES, PREFETCH_BYTES);
}

// LANE_COUNT if there is none, or there is no room to set more aside.
static int lane_to_read(const cursor *k) {
    return k->unread && !(k->siding && siding_is_full(k->siding)) ? __builtin_ctz(k->unread)
                                                                  : LANE_COUNT;
}

// The list to take from. NULL where `*lane` must be read on first, or there is nothing at all.
static offer_list *choose(cursor *k, bool deferring, int *lane) {
    *lane = lane_to_read(k);
    bool offered = k->offers.count && LANE_OF(k->offers.items[0].key) <= *lane;
    int first_lane = offered ? LANE_OF(k->offers.items[0].key) : *lane;
    if (k->deferred.count && (first_lane == LANE_COUNT ||
                              (!deferring && LANE_OF(k->deferred.items[0].key) <= first_lane)))
        return &k->deferred;
    return offered ? &k->offers : NULL;
}

cursor_result cursor_step(cursor *k, bool fair, uint64_t train, int *budget, claim **found,
                          unsigned *slot) {
    if (k->loading)
        return CURSOR_EMPTY;
    bool deferring = fair && k->retry_went_last && k->deferred.count < DEFERRED_MAX;
    int lane;
    offer_list *list = choose(k, deferring, &lane);
    if (!list || !list->items[0].claim) {
        *budget -= READ_COST;
        if (!list && lane == LANE_COUNT)
            visit(k, NULL);
        bool read = list ? open_offer(k, list) : lane < LANE_COUNT && read_on(k, lane);
        return read ? CURSOR_AGAIN : CURSOR_EMPTY;
    }
    offer *first = &list->items[0];
    claim *c = first->claim;
    *budget -= 1;
    first->slots &= c->slots[STATE_WAITING];
    if (!first->slots) {
        ARRAY_REMOVE(*list, 0);
        claim_unpin(c);
        return CURSOR_AGAIN;
    }
    if (c->storage != CLAIM_STORED && (k->remote || agenda_stores_first(c->queue->broker)))
        return CURSOR_EMPTY; // the commit wakes its consumers
    *found = c;
    *slot = FIRST_SLOT(first->slots);
    first->slots &= first->slots - 1;
    if (first->slots)
        prefetch(c->segment, FIRST_SLOT(first->slots));
    if (!eligible(k, c, *slot, deferring && list == &k->offers, train))
        return CURSOR_AGAIN;
    k->retry_went_last = c->noted & BIT(*slot);
    return CURSOR_FOUND;
}

cursor_result cursor_step_aside(cursor *k, int64_t key, uint64_t train, int *budget, claim **found,
                                unsigned *slot) {
    int64_t place = siding_first(k->siding, key);
    claim *c = k->visited;
    if (!c || c->key != KEY_OF(place)) {
        *budget -= READ_COST;
        if (!load(k, KEY_OF(place), KEY_OF(place) + 1, &c))
            return CURSOR_EMPTY;
        visit(k, c);
        if (!c)
            siding_remove(k->siding, key, place);
        return CURSOR_AGAIN;
    }
    *budget -= 1;
    *found = c;
    *slot = SLOT_OF(place);
    siding_remove(k->siding, key, place);
    return c->slots[STATE_WAITING] & BIT(*slot) && eligible(k, c, *slot, false, train)
               ? CURSOR_FOUND
               : CURSOR_AGAIN;
}

int64_t cursor_first_unseen(const cursor *k) {
    int lane = lane_to_read(k);
    int64_t unread = lane < LANE_COUNT ? k->next[lane] : INT64_MAX;
    return k->offers.count && k->offers.items[0].key < unread ? k->offers.items[0].key : unread;
}
