#include "broker/queues/read_ahead.h"

#include "base/clock.h"
#include "base/lock.h"
#include "base/thread.h"
#include "store/reader.h"

#include <sched.h>
#include <utlist.h>

// How many cursors it follows at once, and how far ahead of each it gets. It is woken when half of
// that is used up, since a wake costs as much as several messages do.
#define WINDOWS 4
#define AHEAD_BYTES ((size_t)1 << 20)
#define AHEAD_CLAIMS 256
#define ABANDONED_NS (500 * NS_PER_MS)

typedef struct fetched {
    claim_row row;
    segment *segment;
    struct fetched *prev, *next;
} fetched;

typedef struct {
    claim_range ahead; // its cursor is 0 while the window is unused
    int64_t next;      // the first key that has not been read
    int64_t followed_ns;
    fetched *found; // in order
    size_t found_count, found_bytes;
} window;

struct read_ahead {
    store *store;
    bool useful; // there is a second processor
    body_preparer *prepare;
    reader *reader; // belongs to the thread

    ranked_lock lock; // guards the rest
    pthread_cond_t wake;
    pthread_t thread;
    bool started, closing;
    window windows[WINDOWS];
};

static size_t bytes_held(const segment *s) {
    return s->size + (s->preparations.count ? s->preparations.items[0]->results.capacity : 0);
}

static segment *pop(window *t) {
    fetched *first = t->found;
    segment *s = first->segment;
    DL_DELETE(t->found, first);
    free(first);
    t->found_count--;
    t->found_bytes -= bytes_held(s);
    return s;
}

static void abandon(window *t) {
    while (t->found)
        segment_release(pop(t));
    *t = (window){0};
}

// Whether it has more to read, and holds less than one part in `parts` of what it may.
static bool is_short(const window *t, size_t parts) {
    return t->next < t->ahead.end && t->found_bytes < AHEAD_BYTES / parts &&
           t->found_count < AHEAD_CLAIMS / parts;
}

typedef struct {
    queue_tables *tables;
    fetched found;
} reading;

static bool read_segment(const claim_row *row, void *user) {
    reading *r = user;
    fault ignored;
    r->found.row = *row;
    r->found.segment = segment_read(r->tables, row, &ignored);
    return false;
}

static void prepare_bodies(body_preparer *prepare, segment *s) {
    prepared_bodies *p = prepared_make(prepare, s->messages, s->count);
    for (unsigned slot = 0; slot < s->count; slot++)
        segment_add_prepared(s, slot, p, slot);
    prepared_release(p);
}

// Its segment is NULL at the end, and after any trouble, which is for the listener's read to
// report.
static fetched read_claim(read_ahead *s, const claim_range *ahead) {
    fault ignored;
    s->reader = s->reader ? s->reader : reader_open(s->store, &ignored);
    if (!s->reader)
        return (fetched){0};
    reading r = {.tables = reader_take(s->reader)};
    queue_tables_each_claim(r.tables, ahead->queue, ahead->first, ahead->end, read_segment, &r,
                            &ignored);
    reader_give_back(s->reader);
    if (r.found.segment)
        prepare_bodies(s->prepare, r.found.segment);
    return r.found;
}

static void extend(read_ahead *s, window *t) {
    claim_range wanted = t->ahead;
    wanted.first = t->next;
    lock_drop(&s->lock);
    fetched f = read_claim(s, &wanted);
    lock_take(&s->lock);
    if (t->ahead.cursor != wanted.cursor || t->next != wanted.first) {
        if (f.segment)
            segment_release(f.segment); // the cursor has overtaken it, or turned away
        return;
    }
    t->next = f.segment ? f.row.key + 1 : wanted.end;
    if (!f.segment)
        return;
    fetched *kept = memcpy(NEW(fetched), &f, sizeof f);
    DL_APPEND(t->found, kept);
    t->found_count++;
    t->found_bytes += bytes_held(f.segment);
}

static void *read_for_cursors(void *user) {
    read_ahead *s = user;
    lock_take(&s->lock);
    while (!s->closing) {
        int64_t now_ns = clock_monotonic_ns();
        bool followed = false;
        window *shortest = NULL;
        for (window *t = s->windows; t < s->windows + WINDOWS; t++) {
            if (t->ahead.cursor && now_ns - t->followed_ns >= ABANDONED_NS)
                abandon(t);
            followed |= t->ahead.cursor != 0;
            if (is_short(t, 1) && (!shortest || t->found_bytes < shortest->found_bytes))
                shortest = t;
        }
        if (shortest)
            extend(s, shortest);
        else if (followed)
            lock_wait_until(&s->wake, &s->lock, now_ns + ABANDONED_NS);
        else
            lock_wait(&s->wake, &s->lock);
    }
    lock_drop(&s->lock);
    return NULL;
}

read_ahead *read_ahead_open(store *st, body_preparer *prepare) {
    read_ahead *s = NEW(read_ahead);
    cpu_set_t processors;
    *s = (read_ahead){.store = st,
                      .prepare = prepare,
                      .useful = sched_getaffinity(0, sizeof processors, &processors) != 0 ||
                                CPU_COUNT(&processors) > 1,
                      .lock = RANKED_LOCK(LOCK_LEAF),
                      .wake = PTHREAD_COND_INITIALIZER};
    return s;
}

void read_ahead_close(read_ahead *s) {
    if (!s)
        return;
    lock_take(&s->lock);
    s->closing = true;
    pthread_cond_signal(&s->wake);
    lock_drop(&s->lock);
    if (s->started)
        pthread_join(s->thread, NULL);
    for (window *t = s->windows; t < s->windows + WINDOWS; t++)
        abandon(t);
    reader_close(s->reader);
    free(s);
}

static window *window_for(read_ahead *s, int64_t cursor) {
    window *unused = NULL;
    for (window *t = s->windows; t < s->windows + WINDOWS; t++) {
        if (t->ahead.cursor == cursor)
            return t;
        unused = t->ahead.cursor ? unused : t;
    }
    return unused;
}

static void advance(window *t, claim_range ahead) {
    if (ahead.first < t->ahead.first)
        abandon(t);
    while (t->found && t->found->row.key < ahead.first)
        segment_release(pop(t));
    t->ahead = ahead;
    t->next = t->next > ahead.first ? t->next : ahead.first;
    t->followed_ns = clock_monotonic_ns();
}

void read_ahead_follow(read_ahead *s, claim_range ahead) {
    if (!s->useful || ahead.first >= ahead.end)
        return;
    lock_take(&s->lock);
    s->started =
        s->started || thread_start(THREAD_READ_AHEAD, read_for_cursors, s, &s->thread, &(fault){0});
    window *t = s->started ? window_for(s, ahead.cursor) : NULL;
    if (t)
        advance(t, ahead);
    bool wake = t && is_short(t, 2);
    lock_drop(&s->lock);
    if (wake)
        pthread_cond_signal(&s->wake);
}

segment *read_ahead_take(read_ahead *s, const claim_row *row) {
    segment *ready = NULL;
    lock_take(&s->lock);
    for (window *t = s->windows; t < s->windows + WINDOWS && !ready; t++) {
        // A stored message never changes, so an earlier reading that has every slot is as good.
        const claim_row *read = t->found ? &t->found->row : NULL;
        if (read && read->queue == row->queue && read->segment == row->segment &&
            !(row->present & ~read->present))
            ready = pop(t);
    }
    lock_drop(&s->lock);
    return ready;
}
