#include "broker/view.h"

#include "base/clock.h"
#include "broker/run.h"

// A view that is offered more than this without being read goes back and reads the lane again.
#define LEADS_MAX 8192
#define READ_COST 16
#define CACHE_LINE_BYTES 64
#define PREFETCH_BYTES 512
#define SCOUTED_BYTES_MIN 4096

view *view_open(queue *q, const char *selector_text, selector *compiled, bool remote) {
    for (view *v = q->views; v; v = v->sibling) {
        if (v->remote == remote &&
            bytes_equal(bytes_of(v->selector_text), bytes_of(selector_text))) {
            selector_free(compiled);
            return v;
        }
    }
    view *v = NEW(view);
    *v = (view){.queue = q,
                .id = ++q->broker->last_view_id,
                .selector_text = memory_text(bytes_of(selector_text)),
                .selector = compiled,
                .remote = remote,
                .unread = (1U << LANE_COUNT) - 1};
    for (int lane = 0; lane < LANE_COUNT; lane++)
        v->next[lane] = LANE_START(lane);
    DL_APPEND2(q->views, v, prev, sibling);
    q->census = (census){.asked = q->census.asked};
    return v;
}

static void rewind_leads(view *v) {
    for (size_t i = 0; i < v->leads.count; i++) {
        lead *l = &v->leads.items[i];
        int lane = LANE_OF(l->key);
        if (l->key < v->next[lane])
            v->next[lane] = l->key;
        v->unread |= 1U << lane;
        if (l->run)
            run_unpin(l->run);
    }
    v->leads.count = 0;
}

void view_close(view *v) {
    queue *q = v->queue;
    rewind_leads(v);
    if (v->parked)
        scratch_discard(q->broker->scratch, v->id);
    DL_DELETE2(q->views, v, prev, sibling);
    q->census = (census){.asked = q->census.asked};
    selector_free(v->selector);
    free(v->selector_text);
    free(v->leads.items);
    free(v);
}

static void wake(view *v) {
    for (consumer *c = v->consumers; c && v->armed; c = c->next) {
        if (c->armed) {
            c->armed = false;
            v->armed--;
            c->ready(c->user);
        }
    }
}

static void offer(view *v, int64_t key, uint64_t slots) {
    if (v->leads.count >= LEADS_MAX)
        rewind_leads(v);
    if (key >= v->next[LANE_OF(key)]) {
        v->unread |= 1U << LANE_OF(key);
    } else {
        size_t low = 0, high = v->leads.count;
        while (low < high) {
            size_t middle = (low + high) / 2;
            if (v->leads.items[middle].key < key)
                low = middle + 1;
            else
                high = middle;
        }
        if (low < v->leads.count && v->leads.items[low].key == key)
            v->leads.items[low].slots |= slots;
        else
            ARRAY_INSERT(v->leads, low, (lead){key, slots, NULL});
    }
    wake(v);
}

void view_offer(queue *q, int64_t key, uint64_t slots) {
    for (view *v = q->views; v && LANE_OF(key) < LANE_COUNT; v = v->sibling)
        offer(v, key, slots);
}

void view_wake(queue *q) {
    for (view *v = q->views; v; v = v->sibling)
        wake(v);
}

void view_unpark(queue *q, int64_t group, int64_t place) {
    for (view *v = q->views; v; v = v->sibling)
        if (v->parked)
            v->parked -= scratch_remove(q->broker->scratch, v->id, group, place);
}

void view_advance_group(queue *q, int64_t group) {
    for (view *v = q->views; v; v = v->sibling) {
        int64_t place = v->parked ? scratch_first(q->broker->scratch, v->id, group) : -1;
        if (place >= 0)
            offer(v, KEY_OF(place), BIT(SLOT_OF(place)));
    }
}

void view_hold(queue *q, int64_t group, int64_t holder, int64_t place) {
    if (group)
        scratch_add(q->broker->scratch, -q->id, group, place);
    if (holder)
        scratch_add(q->broker->scratch, -q->id, holder, place);
}

void view_release(queue *q, int64_t group, int64_t holder, int64_t place) {
    if (group && scratch_remove(q->broker->scratch, -q->id, group, place))
        view_advance_group(q, group);
    if (holder && scratch_remove(q->broker->scratch, -q->id, holder, place))
        view_wake(q);
}

bool view_held(queue *q, int64_t name) {
    return scratch_first(q->broker->scratch, -q->id, name) >= 0;
}

static bool group_blocked(queue *q, int64_t group) {
    flight *busy;
    HASH_FIND(by_group, q->busy_groups, &group, sizeof group, busy);
    return busy || view_held(q, group);
}

// Whether the view may take the message now. One that only its group keeps back is remembered.
static bool eligible(view *v, run *r, unsigned slot) {
    const message *m = r->segment->messages[slot];
    if (r->segment->damaged & BIT(slot))
        return true; // to be set aside
    if (v->selector && !selector_matches(v->selector, m, run_attempts(r, slot) + 1))
        return false;
    int64_t group = group_hash(m);
    if (!group || !group_blocked(v->queue, group))
        return true;
    v->parked += scratch_add(v->queue->broker->scratch, v->id, group, PLACE(r->key, slot));
    return false;
}

// The scout pays only where most messages are decoded. A small segment costs more to hand over than
// to read, and a single large message would be held twice.
static void guide_scout(view *v, const run *r) {
    const queue *q = v->queue;
    const segment *s = r->segment;
    if (v->decoded * 2 > v->offered && s->blob && s->size >= SCOUTED_BYTES_MIN &&
        s->size <= SEGMENT_BYTES)
        scout_follow(q->broker->scout,
                     (itinerary){v->id, q->id, r->key + 1, q->last_stored[LANE_OF(r->key)] + 1});
    v->offered = (unsigned)__builtin_popcountll(r->present);
    v->decoded = 0;
}

// Makes the lane's next run the first lead.
static bool read_on(view *v, int lane) {
    run *r;
    // A remote consumer reads on the network's thread, where it would keep handlers waiting.
    if (!v->remote)
        ledger_borrow_writer(v->queue->broker->ledger);
    bool read = run_find(v->queue, v->next[lane], LANE_START(lane + 1), &r);
    ledger_return_writer(v->queue->broker->ledger);
    if (!read)
        return false;
    if (r) {
        ARRAY_INSERT(v->leads, 0, (lead){r->key, ALL_SLOTS, r});
        v->next[lane] = r->key + 1;
        guide_scout(v, r);
    } else {
        v->unread &= ~(1U << lane);
    }
    return true;
}

static bool stored_only(const view *v) {
    broker *b = v->queue->broker;
    if (b->store_first_until_ns && clock_monotonic_ns() >= b->store_first_until_ns)
        b->store_first_until_ns = 0;
    return v->remote || b->store_first_until_ns;
}

// It was written on another core, and can cross over while the one before it is handled.
static void prefetch(const segment *s, unsigned slot) {
    const char *m = (const char *)s->messages[slot], *scan = (const char *)segment_scan_of(s, slot);
    __builtin_prefetch(m);
    __builtin_prefetch(m + CACHE_LINE_BYTES);
    const char *body = scan ? scan : m + CACHE_LINE_BYTES;
    for (size_t offset = 0; offset < PREFETCH_BYTES; offset += CACHE_LINE_BYTES)
        __builtin_prefetch(body + offset);
}

view_result view_next(view *v, int *budget, run **found, unsigned *slot) {
    while (*budget > 0) {
        int lane = v->unread ? __builtin_ctz(v->unread) : LANE_COUNT;
        lead *l = v->leads.count ? &v->leads.items[0] : NULL;
        if (!l || LANE_OF(l->key) > lane) {
            if (lane == LANE_COUNT || !read_on(v, lane))
                return VIEW_EMPTY;
            *budget -= READ_COST;
            continue;
        }
        if (!l->run && !run_find(v->queue, l->key, l->key + 1, &l->run))
            return VIEW_EMPTY;
        run *r = l->run;
        l->slots &= r ? r->present & ~(r->taken | r->waiting) : 0;
        if (!l->slots) {
            if (r)
                run_unpin(r);
            ARRAY_REMOVE(v->leads, 0);
            *budget -= 1;
            continue;
        }
        if (r->state != RUN_STORED && stored_only(v))
            return VIEW_EMPTY; // the commit wakes its consumers
        *found = r;
        *slot = FIRST_SLOT(l->slots);
        l->slots &= l->slots - 1;
        if (l->slots)
            prefetch(r->segment, FIRST_SLOT(l->slots));
        if (eligible(v, r, *slot))
            return VIEW_FOUND;
        *budget -= 1;
    }
    return VIEW_PAUSED;
}
