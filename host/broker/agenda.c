#include "broker/agenda.h"

#include <stdatomic.h>
#include <sys/param.h>

// A handler that has promised to commit gets this long past the deadline to do so.
#define GRACE_NS NS_PER_MS
// Putting a commit off lets a stream of arrivals be handled without being stored. With fewer than
// this to a commit there is little to gain, so whoever waits for it is served sooner.
#define STREAM_MESSAGES 64
#define ANSWER_WITHIN_NS (2 * NS_PER_MS)
#define TURN_PER_COMMIT 3
#define LONGEST_TURN_NS (25 * NS_PER_MS)
#define MEAN_OVER_COMMITS 8

typedef struct agenda {
    errands errands;
    int64_t due_ms[TIMER_COUNT], horizon_ms;
    int64_t store_first_until_ns;
    pthread_cond_t wake;
    bool resting;            // the housekeeper is in a long sleep
    int64_t usual_commit_ns; // belongs to the writer's holder

    // These are read without the lock.
    _Atomic int64_t pending_since_ns; // 0 while nothing awaits a commit
    _Atomic int64_t turn_ends_ns, short_turn_ends_ns;
    _Atomic uint64_t commits;
    atomic_bool promised, awaited, streaming;
} agenda;

agenda *agenda_open(void) {
    agenda *a = NEW(agenda);
    pthread_cond_init(&a->wake, NULL);
    return a;
}

void agenda_close(agenda *a) {
    errands_end(&a->errands);
    free(a->errands.values.items);
    pthread_cond_destroy(&a->wake);
    free(a);
}

void agenda_note(broker *b) {
    agenda *a = b->agenda;
    if (a->pending_since_ns)
        return;
    a->pending_since_ns = clock_monotonic_ns();
    if (a->resting)
        agenda_wake(b);
}

// A handler that has promised may be in line for the writer, behind other handlers.
static bool promise_is_reliable(const broker *b) {
    const agenda *a = b->agenda;
    return a->promised &&
           (!a->awaited || a->streaming || !writer_contended(store_writer(b->store)));
}

void agenda_hurry(broker *b) {
    agenda_note(b);
    b->agenda->awaited = true;
    if (!promise_is_reliable(b))
        agenda_wake(b);
}

void agenda_confirm(broker *b, confirm *c) {
    errands *e = &b->agenda->errands;
    c->next = NULL;
    *(e->confirms ? &e->last_confirm->next : &e->confirms) = c;
    e->last_confirm = c;
    agenda_hurry(b);
}

void agenda_put_value(broker *b, keyed_value v) {
    ARRAY_PUSH(b->agenda->errands.values,
               (keyed_value){{memory_text(v.key), v.key.len}, {memory_text(v.value), v.value.len}});
    agenda_note(b);
}

void agenda_take(broker *b, errands *empty) {
    agenda *a = b->agenda;
    errands taken = a->errands;
    a->errands = *empty;
    *empty = taken;
    a->pending_since_ns = 0;
    a->awaited = false;
}

confirm *errands_end(errands *e) {
    for (size_t i = 0; i < e->values.count; i++) {
        free((char *)e->values.items[i].key.ptr);
        free((char *)e->values.items[i].value.ptr);
    }
    confirm *waiting = e->confirms;
    e->confirms = NULL;
    e->values.count = 0;
    return waiting;
}

bool agenda_wants_commit(const broker *b, int64_t now_ns, bool lazy) {
    const agenda *a = b->agenda;
    if (!a->pending_since_ns || (lazy && !a->awaited))
        return false;
    if (promise_is_reliable(b))
        return agenda_overdue(b, now_ns - GRACE_NS);
    return a->awaited || now_ns - a->pending_since_ns >= COMMIT_WITHIN_NS;
}

bool agenda_pending(const broker *b) {
    return b->agenda->pending_since_ns != 0;
}

bool agenda_promised(const broker *b) {
    return b->agenda->promised;
}

void agenda_promise(broker *b, bool promised) {
    b->agenda->promised = promised;
    // Without the lock this signal can be missed, and then the housekeeper's tick makes up for it.
    if (!promised && b->agenda->awaited)
        agenda_wake(b);
}

bool agenda_overdue(const broker *b, int64_t now_ns) {
    const agenda *a = b->agenda;
    int64_t since_ns = a->pending_since_ns;
    if (!since_ns)
        return false;
    if (a->awaited && !a->streaming)
        return now_ns - since_ns >= ANSWER_WITHIN_NS && now_ns >= a->short_turn_ends_ns;
    return now_ns - since_ns >= COMMIT_WITHIN_NS && now_ns >= a->turn_ends_ns;
}

// Storing a message can cost more than handling it. If such commits followed one another, handlers
// would fall ever further behind, so after a long one they get a longer turn. The short turn only
// keeps a slow disk from taking more than half of their time.
void agenda_note_commit(broker *b, size_t arrived, int64_t began_ns) {
    agenda *a = b->agenda;
    int64_t now_ns = clock_monotonic_ns(), commit_ns = MIN(now_ns - began_ns, LONGEST_TURN_NS);
    a->usual_commit_ns += (commit_ns - a->usual_commit_ns) / MEAN_OVER_COMMITS;
    a->streaming = arrived >= STREAM_MESSAGES;
    a->turn_ends_ns = now_ns + MIN(TURN_PER_COMMIT * commit_ns, LONGEST_TURN_NS);
    a->short_turn_ends_ns = now_ns + MIN(commit_ns, a->usual_commit_ns);
}

void agenda_count_commit(broker *b) {
    b->agenda->commits++;
}

uint64_t agenda_commits(const broker *b) {
    return b->agenda->commits;
}

int64_t agenda_due_ms(const broker *b, timer_kind timer) {
    return b->agenda->due_ms[timer];
}

int64_t agenda_next_due_ms(const broker *b) {
    int64_t next_ms = INT64_MAX;
    for (timer_kind timer = 0; timer < TIMER_COUNT; timer++)
        if (b->agenda->due_ms[timer] < next_ms)
            next_ms = b->agenda->due_ms[timer];
    return next_ms;
}

void agenda_set_due(broker *b, timer_kind timer, int64_t due_ms) {
    if (b->agenda->resting && due_ms < b->agenda->due_ms[timer])
        agenda_wake(b);
    b->agenda->due_ms[timer] = due_ms;
}

void agenda_due_by(broker *b, timer_kind timer, int64_t due_ms) {
    if (due_ms && due_ms < b->agenda->due_ms[timer])
        agenda_set_due(b, timer, due_ms);
}

int64_t agenda_horizon_ms(const broker *b) {
    return b->agenda->horizon_ms;
}

void agenda_set_horizon(broker *b, int64_t horizon_ms) {
    b->agenda->horizon_ms = horizon_ms;
}

void agenda_store_first(broker *b, int64_t until_ns) {
    b->agenda->store_first_until_ns = until_ns;
}

bool agenda_stores_first(broker *b) {
    agenda *a = b->agenda;
    if (a->store_first_until_ns && clock_monotonic_ns() >= a->store_first_until_ns)
        a->store_first_until_ns = 0;
    return a->store_first_until_ns != 0;
}

void agenda_sleep(broker *b, int64_t until_ns, bool ticking) {
    b->agenda->resting = !ticking;
    lock_wait_until(&b->agenda->wake, &b->lock, until_ns);
    b->agenda->resting = false;
}

void agenda_wake(broker *b) {
    pthread_cond_signal(&b->agenda->wake);
}
