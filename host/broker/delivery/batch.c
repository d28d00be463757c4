#include "broker/delivery/batch.h"

#include "base/clock.h"
#include "broker/delivery/cursor.h"
#include "broker/delivery/flight.h"
#include "broker/delivery/gate.h"
#include "broker/delivery/gates.h"
#include "broker/delivery/key_reader.h"

#include <assert.h>

#define BATCH_BYTES_MAX ((size_t)16 << 20)
// Past these, the oldest forming batch does not wait to be filled.
#define GATHERED_MAX 32768
#define GATHERED_BYTES_MAX ((size_t)32 << 20)
#define PATIENCE_BITS_MAX 16

// A list through each delivery's `companion`.
typedef struct {
    flight *first, *last;
    size_t count;
} chain;

typedef struct {
    int64_t value, limit; // the hashes of its batchKey and its limitKey
    int64_t retried;      // retries do not hold up new messages, nor wait for them
} batch_key;

struct batch {
    batcher *owner;
    batch_key key;
    chain rest; // its messages that are not running
    size_t bytes;
    int64_t due_ms;
    uint64_t grown_in; // the round in which it last took a message
    // While it is being split.
    size_t piece;    // how many are to run next; 0 for all
    size_t suspects; // so many at the front have failed together
    size_t guilty;   // how many have failed alone
    bool succeeded, singly;
    batch *prev, *next; // in `forming` or `ready`, unless it is running
    UT_hash_handle hh;
};

struct batcher {
    consumer *consumer;
    size_t size;
    int64_t wait_ms;
    key_reader key; // with no name if there is no batchKey
    bool strict, paused;
    bool disturbed; // messages have gone back since the consumer last looked for any
    uint64_t train, round;
    batch *by_key, *forming; // the same batches; the list is in order of `due_ms`
    batch *ready;
    size_t forming_count, forming_bytes; // of messages
    // The segments that new messages have pinned, which cannot be copied before they are stored.
    size_t pinned_bytes;
    const claim *last_pinned;
};

static flight *next_of(const flight *fl) {
    return fl->delivery.companion ? FLIGHT_OF(fl->delivery.companion) : NULL;
}

static void append(chain *c, flight *fl) {
    if (c->count++)
        c->last->delivery.companion = &fl->delivery;
    else
        c->first = fl;
    c->last = fl;
}

static flight *pop(chain *c) {
    flight *fl = c->first;
    if (fl) {
        c->first = next_of(fl);
        c->count--;
        fl->delivery.companion = NULL;
    }
    return fl;
}

static void count_gathered(const batch *b, int64_t change) {
    outlet *o = b->owner->consumer->cursor->queue->outlet;
    o->gathered += change;
    o->in_flight -= change;
}

static void keep(batch *b, flight *fl) {
    append(&b->rest, fl);
    count_gathered(b, 1);
}

static chain cut(batch *b, size_t most) {
    chain piece = {0};
    while (piece.count < most && b->rest.count)
        append(&piece, pop(&b->rest));
    count_gathered(b, -(int64_t)piece.count);
    return piece;
}

static void give_back(chain c) {
    for (flight *fl; (fl = pop(&c));)
        flight_settle(fl, &(verdict){.outcome = OUTCOME_RETURNED});
}

static void dissolve(batch *b) {
    give_back(cut(b, SIZE_MAX));
    free(b);
}

batcher *batcher_open(consumer *c, const batch_policy *policy, bool strict) {
    batcher *all = NEW(batcher);
    *all = (batcher){c, policy->size, policy->wait_ms, .strict = strict};
    if (policy->key)
        all->key = key_reader_of(policy->key, 0);
    gates_ensure(c);
    all->train = ++c->cursor->queue->outlet->last_train;
    return all;
}

void batcher_close(batcher *all) {
    batcher_give_back(all);
    free(all->key.name);
    free(all);
}

uint64_t batcher_train(const batcher *all) {
    return all->train;
}

// The batch takes no more messages, so the next of its groups wait for it.
static void seal(batch *b) {
    batcher *all = b->owner;
    HASH_DELETE(hh, all->by_key, b);
    assert(b != all->forming || b->next || b->prev == b);
    DL_DELETE(all->forming, b);
    all->forming_count -= b->rest.count;
    all->forming_bytes -= b->bytes;
    for (flight *fl = b->rest.first; fl; fl = next_of(fl))
        fl->train = 0;
    DL_APPEND(all->ready, b);
}

void batcher_give_back(batcher *all) {
    while (all->forming)
        seal(all->forming);
    batch *b = all->ready;
    all->ready = NULL;
    for (batch *next; b; b = next) {
        next = b->next;
        dissolve(b);
        all->disturbed = true;
    }
}

void batcher_pause(batcher *all) {
    all->paused = true;
    batcher_give_back(all);
}

void batch_give_back_all(queue *q) {
    for (cursor *k = outlet_cursors(q); k && q->outlet->gathered; k = k->sibling)
        for (consumer *c = k->consumers; c; c = c->next)
            if (c->batcher)
                batcher_give_back(c->batcher);
}

static batch_key key_for(const batcher *all, const claim *c, unsigned slot, const message *m) {
    const siding *limited = all->consumer->cursor->siding;
    return (batch_key){all->key.name ? key_reader_read(&all->key, m) : 0,
                       limited ? siding_key(limited, m) : 0, !all->strict && c->noted & BIT(slot)};
}

bool batch_is_for(const batch *b, const claim *c, unsigned slot) {
    batch_key key = key_for(b->owner, c, slot, c->segment->messages[slot]);
    return memcmp(&key, &b->key, sizeof key) == 0;
}

// A lent message's time is its producer's, and says nothing of what else is about to be fetched.
static int64_t due_ms_for(const batcher *all, const flight *fl) {
    const message *m = fl->delivery.message;
    int64_t waited_ms = message_has(m, FIELD_SOURCE) ? 0 : clock_wall_ms() - m->delivery_time_ms;
    int64_t wait_ms = fl->claim->noted & BIT(fl->slot) ? 0 : all->wait_ms;
    return clock_steady_ms() + (waited_ms >= wait_ms ? 0
                                : waited_ms > 0      ? wait_ms - waited_ms
                                                     : wait_ms);
}

static batch *begin(batcher *all, batch_key key, int64_t due_ms) {
    batch *b = NEW(batch);
    *b = (batch){all, key, .due_ms = due_ms};
    HASH_ADD(hh, all->by_key, key, sizeof key, b);
    batch *before = all->forming ? all->forming->prev : NULL;
    while (before && before->due_ms > due_ms)
        before = before == all->forming ? NULL : before->prev;
    DL_APPEND_ELEM(all->forming, before, b);
    return b;
}

static void note_pin(batcher *all, const flight *fl) {
    if (!all->forming)
        all->pinned_bytes = 0;
    if (all->consumer->copies && !fl->copy && fl->claim != all->last_pinned)
        all->pinned_bytes += fl->claim->segment->size - fl->delivery.message->size;
    all->last_pinned = fl->claim;
}

bool batcher_add(batcher *all, flight *fl) {
    const message *m = fl->delivery.message;
    batch_key key = key_for(all, fl->claim, fl->slot, m);
    batch *b;
    HASH_FIND(hh, all->by_key, &key, sizeof key, b);
    note_pin(all, fl);
    if (!b)
        b = begin(all, key, due_ms_for(all, fl));
    fl->batch = b;
    fl->train = all->train;
    keep(b, fl);
    b->bytes += m->size;
    b->grown_in = all->round;
    all->forming_count++;
    all->forming_bytes += m->size;
    bool full = b->rest.count >= all->size || b->bytes >= BATCH_BYTES_MAX;
    bool crowded = all->forming_count > GATHERED_MAX || all->forming_bytes > GATHERED_BYTES_MAX;
    if (full || crowded)
        seal(full ? b : all->forming);
    if (fl->group)
        cursor_advance_group(fl->claim->queue, fl->group);
    return full || crowded;
}

// One that is due still waits for as long as it is being filled.
bool batcher_end_round(batcher *all, bool exhausted) {
    int64_t now_ms = all->forming ? clock_steady_ms() : 0;
    bool sealed = false;
    for (batch *b = all->forming, *next; b && b->due_ms <= now_ms; b = next) {
        next = b->next;
        if (exhausted || b->grown_in != all->round) {
            seal(b);
            sealed = true;
        }
    }
    all->round++;
    return sealed;
}

// Messages that are gathered afresh are stored by now, and so are copied.
bool batcher_rest(batcher *all) {
    if (all->forming && all->pinned_bytes > GATHERED_BYTES_MAX)
        batcher_give_back(all);
    if (all->forming)
        gate_wake_at(all->consumer, all->forming->due_ms);
    bool disturbed = all->disturbed;
    all->disturbed = false;
    return !disturbed;
}

// Whether nothing has overtaken it while it waited. Otherwise taking it afresh will see to that.
static bool still_wanted(const flight *fl) {
    const message *m = fl->delivery.message;
    return !flight_stale(fl) && (!m->expiration_ms || message_expiry_ms(m) > clock_steady_ms());
}

// The first of a running chain answers for the order of all.
static void share_order(flight *to, const flight *from) {
    to->follows = from->follows;
    to->undo_count = from->undo_count;
}

// Messages that wait for their keys are better off in the queue, once there are many.
static batch *first_admitted(batcher *all) {
    size_t refused = 0;
    for (batch *b = all->ready; b; b = b->next) {
        if (gate_admits(b->rest.first))
            return b;
        if (!b->key.limit)
            return NULL;
        refused += b->rest.count;
    }
    if (refused > GATHERED_MAX)
        batcher_give_back(all);
    return NULL;
}

flight *batcher_take(batcher *all) {
    all->paused = false;
    batch *b = first_admitted(all);
    if (!b)
        return NULL;
    bool probing = gate_excuse_ms(all->consumer);
    chain piece = cut(b, probing ? 1 : b->piece ? b->piece : SIZE_MAX);
    DL_DELETE(all->ready, b);
    bool wanted = true;
    for (flight *fl = piece.first; fl; fl = next_of(fl)) {
        wanted = wanted && still_wanted(fl);
        if (fl->follows && !piece.first->follows)
            share_order(piece.first, fl);
    }
    if (probing || !wanted) {
        give_back(cut(b, SIZE_MAX));
        batcher_give_back(all);
    }
    if (wanted)
        return piece.first;
    give_back(piece);
    free(b);
    all->disturbed = true;
    return NULL;
}

// Retries get one due time, so that they come back as one batch.
static void settle_together(chain c, verdict v) {
    int64_t due_ms = 0;
    for (flight *fl; (fl = pop(&c)); v.backs_off = false)
        if (flight_settle(fl, &v) != OUTCOME_RETURNED && fl->due_ms)
            fl->due_ms = due_ms = due_ms ? due_ms : fl->due_ms;
}

// Takes the chain apart, less the messages that the handler has rejected. Those stay rejected
// unless the call itself counts for nothing.
static chain take_apart(flight *first, bool counts, size_t *rejected) {
    chain kept = {0};
    for (flight *fl = first, *next; fl; fl = next) {
        next = next_of(fl);
        char *reason = fl->delivery.rejection;
        fl->delivery.companion = NULL;
        fl->delivery.rejection = NULL;
        fl->wrote = first->wrote;
        share_order(fl, first);
        *rejected += reason && counts;
        if (reason && counts)
            flight_settle(fl, &(verdict){OUTCOME_REJECTED, .reason = bytes_of(reason)});
        else
            append(&kept, fl);
        free(reason);
    }
    return kept;
}

static unsigned most_deliveries(chain c) {
    unsigned most = 0;
    for (const flight *fl = c.first; fl; fl = next_of(fl))
        most = fl->delivery.count > most ? fl->delivery.count : most;
    return most;
}

static bool may_retry(const batch *b, chain c) {
    return most_deliveries(c) < b->owner->consumer->retry.max_deliveries;
}

static bool must_split(const batch *b, chain c, const verdict *v) {
    if (v->outcome == OUTCOME_FAILED)
        return v->split || b->piece || most_deliveries(c) > 1 || !may_retry(b, c);
    return v->outcome == OUTCOME_REJECTED;
}

static void split(batch *b, chain failed, bool singly) {
    for (flight *fl = failed.first; fl; fl = next_of(fl))
        flight_follow_afresh(fl);
    b->singly |= singly;
    b->suspects = failed.count;
    b->piece = b->singly ? 1 : (failed.count + 1) / 2;
    count_gathered(b, (int64_t)failed.count);
    while (b->rest.count)
        append(&failed, pop(&b->rest));
    b->rest = failed;
}

static void note_success(batch *b, size_t count) {
    b->succeeded = true;
    b->suspects -= count < b->suspects ? count : b->suspects;
    b->piece = b->singly ? 1 : b->suspects ? (b->suspects + 1) / 2 : 2 * count;
}

static void give_back_group(batch *b, int64_t group) {
    chain all = cut(b, SIZE_MAX), followers = {0};
    for (flight *fl; (fl = pop(&all));)
        if (fl->group == group)
            append(&followers, fl);
        else
            keep(b, fl);
    give_back(followers);
}

static bool frees_followers(const flight *settled, outcome result) {
    return result == OUTCOME_REJECTED && !settled->letter;
}

// When every message fails alone, the fault is likely none of theirs. The rest then pay an attempt
// without a call each, though never their last. Each round tries twice as many before that.
static outcome settle_guilty(batch *b, flight *fl, const verdict *v) {
    int64_t group = fl->group;
    unsigned bits = fl->delivery.count - 1;
    outcome result = flight_settle(fl, v);
    b->suspects = 0;
    b->piece = 1;
    if (frees_followers(fl, result) || b->owner->strict)
        return result;
    if (group)
        give_back_group(b, group);
    bool futile = result != OUTCOME_REJECTED && !b->succeeded && !b->singly &&
                  bits < PATIENCE_BITS_MAX && ++b->guilty >> bits;
    if (futile && may_retry(b, b->rest))
        settle_together(cut(b, SIZE_MAX), *v);
    return result;
}

bool batch_is_stale(const flight *first) {
    bool stale = flight_stale(first);
    for (const flight *fl = next_of(first); fl && !stale; fl = next_of(fl))
        stale = fl->claim->storage == CLAIM_VOID;
    return stale;
}

static call_result result_of(outcome o) {
    return o == OUTCOME_ACKNOWLEDGED ? CALL_SUCCEEDED
           : o == OUTCOME_FAILED     ? CALL_FAILED
                                     : CALL_UNDECIDED;
}

// The rest of the batch runs next, or goes back.
static void resume(batch *b, bool goes_on) {
    batcher *all = b->owner;
    if (goes_on && b->rest.count && !all->paused) {
        DL_PREPEND(all->ready, b);
    } else {
        dissolve(b);
        // What a strict consumer has gathered must not overtake what has just gone back.
        if (!goes_on && all->strict)
            batcher_give_back(all);
    }
    if (all->ready)
        cursor_wake_consumer(all->consumer);
}

static outcome settle_chain(flight *first, const verdict *v) {
    batch *b = first->batch;
    // The call ends after all its messages, so that a breaker that it opens treats them alike.
    flight call = {.consumer = first->consumer, .ticket = first->ticket};
    first->ticket.entered = false;
    outcome result = batch_is_stale(first) ? OUTCOME_RETURNED : v->outcome;
    call_result for_breaker = result_of(result);
    bool failed = result == OUTCOME_FAILED || result == OUTCOME_REJECTED, goes_on = true;
    // The search for a guilty message must not open the breaker, nor put that off in an outage.
    if (for_breaker == CALL_FAILED && b->suspects && !b->owner->strict)
        for_breaker = CALL_SUSPECT;
    size_t rejected = 0;
    chain ran = take_apart(first, result != OUTCOME_RETURNED, &rejected);
    if (result == OUTCOME_RETURNED) {
        give_back(ran);
        goes_on = false;
    } else if (failed && ran.count == 1 && !rejected) {
        result = settle_guilty(b, ran.first, v);
        goes_on = frees_followers(ran.first, result) || !b->owner->strict;
    } else if (ran.count && must_split(b, ran, v)) {
        if (v->split || (b->piece && for_breaker != CALL_SUSPECT))
            for_breaker = CALL_UNDECIDED;
        split(b, ran, v->split);
        result = OUTCOME_RETURNED;
    } else {
        goes_on = result == OUTCOME_ACKNOWLEDGED || !ran.count;
        note_success(b, ran.count + rejected);
        settle_together(ran, *v);
    }
    gate_leave(&call, for_breaker);
    resume(b, goes_on);
    return result;
}

outcome batch_settle(flight *first, const verdict *v) {
    return first->batch ? settle_chain(first, v) : flight_settle(first, v);
}

void batch_return_but(flight *first, flight *const *spared, size_t count) {
    batch *b = first->batch;
    chain others = {0};
    for (flight *fl = first, *next; fl; fl = next) {
        next = next_of(fl);
        fl->delivery.companion = NULL;
        if (count && fl == *spared)
            spared++, count--;
        else
            append(&others, fl);
    }
    give_back(others);
    if (b)
        resume(b, false);
}
