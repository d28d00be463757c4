#include "broker/scout.h"

#include "base/clock.h"

#include <sched.h>
#include <utlist.h>

// How many views it follows at once, and how far ahead of each it gets. It is woken when half of
// that is used up, since a wake costs as much as several messages do.
#define TRAILS 4
#define AHEAD_BYTES ((size_t)1 << 20)
#define AHEAD_RUNS 256
#define ABANDONED_NS (500 * NS_PER_MS)

typedef struct finding {
    ledger_run row;
    segment *segment;
    struct finding *prev, *next;
} finding;

typedef struct {
    itinerary ahead; // its view is 0 while the trail is unused
    int64_t next;    // the first key that has not been read
    int64_t followed_ns;
    finding *found; // in order
    size_t found_count, found_bytes;
} trail;

struct scout {
    store *store;
    bool useful;    // there is a second processor
    ledger *ledger; // belongs to the thread

    pthread_mutex_t lock; // guards the rest
    pthread_cond_t wake;
    pthread_t thread;
    bool started, closing;
    trail trails[TRAILS];
};

static size_t bytes_held(const segment *s) {
    return s->size + (s->prescans.count ? s->prescans.items[0]->packed.capacity : 0);
}

static segment *pop(trail *t) {
    finding *first = t->found;
    segment *s = first->segment;
    DL_DELETE(t->found, first);
    free(first);
    t->found_count--;
    t->found_bytes -= bytes_held(s);
    return s;
}

static void abandon(trail *t) {
    while (t->found)
        segment_release(pop(t));
    *t = (trail){0};
}

// Whether it has more to read, and holds less than one part in `parts` of what it may.
static bool is_short(const trail *t, size_t parts) {
    return t->next < t->ahead.end && t->found_bytes < AHEAD_BYTES / parts &&
           t->found_count < AHEAD_RUNS / parts;
}

typedef struct {
    ledger *ledger;
    finding found;
} reading;

static bool read_segment(const ledger_run *row, void *user) {
    reading *r = user;
    fault ignored;
    r->found.row = *row;
    r->found.segment = segment_read(r->ledger, row, &ignored);
    return false;
}

static void scan_bodies(segment *s) {
    prescan *p = prescan_make(s->messages, s->count);
    for (unsigned slot = 0; slot < s->count; slot++)
        segment_add_scan(s, slot, p, slot);
    prescan_release(p);
}

// Its segment is NULL at the end, and after any trouble, which is for the listener's read to
// report.
static finding read_run(scout *s, const itinerary *ahead) {
    fault ignored;
    s->ledger = s->ledger ? s->ledger : ledger_open(s->store, &ignored);
    reading r = {.ledger = s->ledger};
    if (s->ledger)
        ledger_each_run(s->ledger, ahead->queue, ahead->first, ahead->end, read_segment, &r,
                        &ignored);
    if (r.found.segment)
        scan_bodies(r.found.segment);
    return r.found;
}

static void extend(scout *s, trail *t) {
    itinerary wanted = t->ahead;
    wanted.first = t->next;
    pthread_mutex_unlock(&s->lock);
    finding f = read_run(s, &wanted);
    pthread_mutex_lock(&s->lock);
    if (t->ahead.view != wanted.view || t->next != wanted.first) {
        if (f.segment)
            segment_release(f.segment); // the view has overtaken it, or turned away
        return;
    }
    t->next = f.segment ? f.row.key + 1 : wanted.end;
    if (!f.segment)
        return;
    finding *kept = memcpy(NEW(finding), &f, sizeof f);
    DL_APPEND(t->found, kept);
    t->found_count++;
    t->found_bytes += bytes_held(f.segment);
}

static void *roam(void *user) {
    scout *s = user;
    pthread_setname_np(pthread_self(), "scout");
    pthread_mutex_lock(&s->lock);
    while (!s->closing) {
        int64_t now_ns = clock_monotonic_ns();
        bool followed = false;
        trail *shortest = NULL;
        for (trail *t = s->trails; t < s->trails + TRAILS; t++) {
            if (t->ahead.view && now_ns - t->followed_ns >= ABANDONED_NS)
                abandon(t);
            followed |= t->ahead.view != 0;
            if (is_short(t, 1) && (!shortest || t->found_bytes < shortest->found_bytes))
                shortest = t;
        }
        if (shortest)
            extend(s, shortest);
        else if (followed)
            clock_wait_until(&s->wake, &s->lock, now_ns + ABANDONED_NS);
        else
            pthread_cond_wait(&s->wake, &s->lock);
    }
    pthread_mutex_unlock(&s->lock);
    return NULL;
}

scout *scout_open(store *st) {
    scout *s = NEW(scout);
    cpu_set_t processors;
    *s = (scout){.store = st,
                 .useful = sched_getaffinity(0, sizeof processors, &processors) != 0 ||
                           CPU_COUNT(&processors) > 1,
                 .lock = PTHREAD_MUTEX_INITIALIZER,
                 .wake = PTHREAD_COND_INITIALIZER};
    return s;
}

void scout_close(scout *s) {
    if (!s)
        return;
    pthread_mutex_lock(&s->lock);
    s->closing = true;
    pthread_cond_signal(&s->wake);
    pthread_mutex_unlock(&s->lock);
    if (s->started)
        pthread_join(s->thread, NULL);
    for (trail *t = s->trails; t < s->trails + TRAILS; t++)
        abandon(t);
    ledger_close(s->ledger);
    free(s);
}

static trail *trail_for(scout *s, int64_t view) {
    trail *unused = NULL;
    for (trail *t = s->trails; t < s->trails + TRAILS; t++) {
        if (t->ahead.view == view)
            return t;
        unused = t->ahead.view ? unused : t;
    }
    return unused;
}

static void advance(trail *t, itinerary ahead) {
    if (ahead.first < t->ahead.first)
        abandon(t);
    while (t->found && t->found->row.key < ahead.first)
        segment_release(pop(t));
    t->ahead = ahead;
    t->next = t->next > ahead.first ? t->next : ahead.first;
    t->followed_ns = clock_monotonic_ns();
}

void scout_follow(scout *s, itinerary ahead) {
    if (!s->useful || ahead.first >= ahead.end)
        return;
    pthread_mutex_lock(&s->lock);
    s->started = s->started || pthread_create(&s->thread, NULL, roam, s) == 0;
    trail *t = s->started ? trail_for(s, ahead.view) : NULL;
    if (t)
        advance(t, ahead);
    bool wake = t && is_short(t, 2);
    pthread_mutex_unlock(&s->lock);
    if (wake)
        pthread_cond_signal(&s->wake);
}

segment *scout_take(scout *s, const ledger_run *row) {
    segment *ready = NULL;
    pthread_mutex_lock(&s->lock);
    for (trail *t = s->trails; t < s->trails + TRAILS && !ready; t++) {
        // A stored message never changes, so an earlier reading that has every slot is as good.
        const ledger_run *read = t->found ? &t->found->row : NULL;
        if (read && read->queue == row->queue && read->segment == row->segment &&
            !(row->present & ~read->present))
            ready = pop(t);
    }
    pthread_mutex_unlock(&s->lock);
    return ready;
}
