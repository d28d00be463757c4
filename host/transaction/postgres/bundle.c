#include "transaction/postgres/bundle.h"

#include "base/clock.h"
#include "broker/work.h"
#include "transaction/postgres/flow.h"
#include "transaction/postgres/identity.h"
#include "transaction/postgres/upkeep.h"
#include "transaction/transaction.h"

#include <sys/param.h>

#define MOST_MEMBERS 1024
#define MOST_BYTES ((size_t)4 << 20) // of messages, and again of sends
// A bundle is sized to hold its locks for about this long, and for so many round trips more.
#define USUAL_NS (20 * NS_PER_MS)
#define USUAL_ROUND_TRIPS 16
// Past 64, the server's other sessions slow down.
#define MOST_SAVEPOINTS 48
#define SHRINKING 4
// After a transaction that was handed over is lost, this many for each of its calls are not.
#define ALONE_PER_CALL 4

typedef ARRAY(member) member_list;

// What goes from one worker to the next: see handover.h.
typedef struct {
    outer outer;
    member_list members;
    int64_t began_ns;
} parcel;

// The members, by position:
//
//   0 .. first      acknowledged
//   first .. next   their work is in the open transaction; `next` is being called
//   next .. end     yet to be called
//   end             has failed, if `failed`
//   .. count        go back to the queue. One that has been settled has no delivery
typedef struct bundle {
    member_list members;
    size_t first, next, end;
    size_t
        later_end; // if more than `end`: the suspects up to here get a transaction after this one
    bool holds_handover;
    bool adopted; // all but the last member have come from other workers
    bool looked;  // for repeats
    bool failed;
    verdict verdict; // of that failure
    buffer reason, trace;
    bool excused;     // the call in progress follows work that could not be committed
    bool cut;         // it has ended early, and the next may as well
    int64_t began_ns; // when its calls began
    ARRAY(settlement) settlements;
    bundle_report report;
} bundle;

static bundle *bundle_of(transaction *t) {
    outer *s = outer_of(t);
    return s->bundle ? s->bundle : (s->bundle = NEW(bundle));
}

void bundle_free(transaction *t) {
    bundle *b = t->session->bundle;
    if (!b)
        return;
    free(b->members.items);
    free(b->settlements.items);
    buffer_free(&b->reason);
    buffer_free(&b->trace);
    free(b);
}

bool bundle_take(transaction *t, consumer *c, bool *filled) {
    bundle *b = bundle_of(t);
    const data_source_options *o = &t->source->options;
    size_t most = o->own_commits || o->batches ? 1 : t->source->bundle_size, size = 0;
    b->members.count = 0;
    delivery *d = NULL;
    while (b->members.count < most && size < MOST_BYTES && (d = consumer_take_after(c, d))) {
        ARRAY_PUSH(b->members, (member){.delivery = d});
        size += d->message->size;
    }
    *filled = d;
    b->first = b->next = b->later_end = 0;
    b->end = b->members.count;
    b->adopted = b->looked = b->failed = b->cut = false;
    b->report = (bundle_report){0};
    return b->members.count > 0;
}

// Nothing from this position on is to be committed.
static void end_at(bundle *b, size_t position) {
    b->end = position;
    b->later_end = 0;
    b->failed = false;
    b->cut = true;
}

static void fail_at(bundle *b, size_t position, const verdict *v) {
    end_at(b, position);
    b->failed = true;
    b->reason.len = b->trace.len = 0;
    buffer_append(&b->reason, v->reason);
    buffer_append(&b->trace, v->trace);
    b->verdict = *v;
    b->verdict.reason = buffer_bytes(&b->reason);
    b->verdict.trace = buffer_bytes(&b->trace);
}

static void divide(bundle *b, size_t position, size_t end) {
    end_at(b, position);
    b->later_end = end;
}

static void give_up(bundle *b) {
    b->next = b->end = b->first;
    b->later_end = 0;
    b->failed = false;
}

static void give_back(transaction *t, bundle *b, size_t from) {
    for (member *m = b->members.items + from; m < b->members.items + b->members.count; m++) {
        if (m->delivery)
            work_settle(t->broker, m->delivery, &(verdict){.outcome = OUTCOME_RETURNED},
                        &(fault){0});
        m->delivery = NULL;
    }
}

static void note_trouble(bundle *b, const pg_error *e) {
    pg_error_fault(e, &b->report.trouble);
    give_up(b);
}

// A statement's error may be due to what earlier calls have left in the transaction, if only its
// now(). So it counts only for a call that has had the transaction from the start.
static void blame(const outer *s, bundle *b, size_t position, const verdict *failure) {
    bool follows_calls = false;
    for (size_t i = b->first; i < position; i++)
        follows_calls |= !b->members.items[i].repeats;
    const pg_error *e = &s->undone_by;
    if (follows_calls && *e->sqlstate && strcmp(e->sqlstate, QUERY_CANCELED) != 0)
        divide(b, position, position + 1);
    else
        fail_at(b, position, failure);
}

// The error came with the commit, as that of a deferred constraint does, and names no culprit.
static void narrow_down(bundle *b, const verdict *failure) {
    size_t suspects = 0, last = b->first;
    for (size_t i = b->first; i < b->next; i++) {
        if (!b->members.items[i].repeats) {
            suspects++;
            last = i;
        }
    }
    if (suspects == 1)
        fail_at(b, last, failure);
    else
        divide(b, b->first + (b->next - b->first) / 2, suspects ? b->next : 0);
}

// Acts on an error that has lost the transaction, and is not that of the call in progress.
static void recover(transaction *t, bundle *b) {
    const pg_error *e = &t->session->undone_by;
    verdict failure = {OUTCOME_FAILED, .reason = bytes_of(e->text)};
    if (e->kind == PG_CONFLICT || identity_taken(e)) {
        // A long transaction may never win against a program that takes no turns.
        if (t->session->turn)
            t->source->bundle_size = MAX((b->end - b->first) / SHRINKING, 1);
        give_up(b);
    } else if (e->kind == PG_LOST || e->kind == PG_DENIED || e->tag == TAG_OWN) {
        note_trouble(b, e);
    } else if (e->tag == TAG_COMMIT) {
        narrow_down(b, &failure);
    } else if (e->kind == PG_STOPPED) {
        // A later call ran out of time while waiting for this one's write. Neither need be slow.
        end_at(b, e->tag);
    } else {
        blame(t->session, b, e->tag - 1, &failure);
    }
    b->next = b->first;
}

static void acknowledge(transaction *t, bundle *b, confirm *stored) {
    b->settlements.count = 0;
    for (member *m = b->members.items + b->first; m < b->members.items + b->next; m++) {
        ARRAY_PUSH(b->settlements, (settlement){m->delivery, {.outcome = OUTCOME_ACKNOWLEDGED}});
        b->report.repeats += m->repeats;
        b->report.acknowledged += m->repeats ? 0 : delivery_count_kept(m->delivery);
        m->delivery = NULL;
    }
    submission all = {.settlements = b->settlements.items,
                      .settlement_count = b->settlements.count,
                      .confirm = stored};
    broker_submit(t->broker, &all, &(fault){0});
    b->first = b->next;
}

// Commits the calls that have ended.
static bool commit(transaction *t, bundle *b) {
    outer *s = t->session;
    member *members = b->members.items + b->first;
    size_t count = b->next - b->first;
    if (t->source->options.own_commits ||
        (!s->connection && !s->sends.count && !pg_timers_any(&s->timers) &&
         !identity_is_shared(members, count))) {
        acknowledge(t, b, NULL);
        return true;
    }
    bool open = outer_open(t, true), in_ledger = open && identity_record(t, members, count);
    if (open)
        flow_finish(t, members, count);
    if (!open || !outer_commit(t)) {
        recover(t, b);
        return false;
    }
    b->report.commits++;
    acknowledge(t, b, in_ledger ? ledger_await_store(t->source->ledger, s->entry) : NULL);
    return true;
}

static bool await_durable(transaction *t, const bundle *b) {
    ARRAY(delivery *) all = {0};
    for (size_t i = 0; i < b->members.count; i++)
        ARRAY_PUSH(all, b->members.items[i].delivery);
    bool durable = work_await_all_durable(t->broker, all.items, all.count, &(fault){0});
    free(all.items);
    return durable;
}

static void look(transaction *t, bundle *b) {
    pg_error e;
    b->looked = true;
    if (!await_durable(t, b))
        give_up(b);
    else if (!identity_look(t->source, b->members.items, b->end, &e) ||
             !flow_look(t->source, b->members.items, b->end, &e))
        note_trouble(b, &e);
    for (size_t i = 0; i < b->end; i++) {
        const member *m = &b->members.items[i];
        if (m->repeats && m->repeats < m->messages)
            fail_at(b, i, &(verdict){OUTCOME_FAILED, .split = true});
    }
    b->began_ns = clock_monotonic_ns();
}

static int64_t usual_ns(const data_source *source) {
    return USUAL_NS + USUAL_ROUND_TRIPS * source->round_trip_ns;
}

// When its work on the server began, which leaves out the wait for a turn.
static int64_t since_ns(const outer *s) {
    return clock_monotonic_ns() - MAX(s->bundle->began_ns, s->began_ns);
}

static bool is_full(const transaction *t) {
    const outer *s = t->session;
    const pg_connection *c = s->connection;
    return (c && (c->lingers || c->savepoints >= MOST_SAVEPOINTS)) || s->send_bytes >= MOST_BYTES ||
           since_ns(s) > 2 * usual_ns(t->source);
}

// Whether it has blocked only in steps that are stored, so that running it again repeats nothing.
// Under READ COMMITTED such calls run side by side instead, and a timer has to be claimed in order.
static bool may_join_others(const transaction *t) {
    const data_source_options *o = &t->source->options;
    return t->delivery && t->session->blocked && !t->acted_outside && !o->own_commits &&
           o->isolation != PG_READ_COMMITTED && !message_has(t->delivery->message, FIELD_TIMER_KEY);
}

// Blocking has left the call alone in its bundle.
void bundle_join_others(transaction *t) {
    bundle *b = bundle_of(t);
    outer *s = t->session;
    if (!may_join_others(t) || b->holds_handover)
        return;
    member own = b->members.items[b->next];
    parcel *p = handover_take(t->source->handover);
    b->holds_handover = true;
    b->adopted = p;
    b->began_ns = p ? p->began_ns : clock_monotonic_ns();
    b->members.count = 0;
    if (p) {
        free(b->members.items);
        b->members = p->members;
        outer_move(&p->outer, s);
        free(p->outer.sends.items);
        free(p);
    }
    b->first = 0;
    b->next = b->members.count;
    ARRAY_PUSH(b->members, own);
    s->tag = b->end = b->members.count;
}

// Returns whether another worker has taken over the calls that have ended.
static bool hand_over(transaction *t, bundle *b) {
    if (!b->holds_handover || b->next >= MOST_MEMBERS || is_full(t) ||
        !handover_is_wanted(t->source->handover))
        return false;
    parcel *p = NEW(parcel);
    outer_move(t->session, &p->outer);
    p->members = b->members;
    p->began_ns = b->began_ns;
    b->members = (member_list){0};
    b->next = b->end = 0;
    b->holds_handover = false;
    handover_give(t->source->handover, p);
    return true;
}

// Adopted calls are not run again here, since each would block. They go back, at no cost, and come
// again with a transaction each.
static void disperse_if_lost(transaction *t, bundle *b) {
    if (!b->adopted || !t->session->undone)
        return;
    handover_suspend(t->source->handover, ALONE_PER_CALL * b->members.count);
    give_up(b);
}

delivery *bundle_next(transaction *t) {
    bundle *b = bundle_of(t);
    outer *s = t->session;
    if (!b->looked)
        look(t, b);
    for (;;) {
        disperse_if_lost(t, b);
        while (b->next < b->end && b->members.items[b->next].repeats)
            b->next++;
        if (b->next < b->end && flow_awaits_withdrawal(t, b->members.items[b->next].delivery))
            end_at(b, b->next);
        if (b->next < b->end)
            break;
        if (b->first < b->next && hand_over(t, b))
            return NULL;
        if (b->first < b->next)
            commit(t, b);
        else if (b->end < b->later_end)
            end_at(b, b->later_end);
        else
            return NULL;
    }
    s->several = b->end - b->first > 1;
    s->tag = b->next + 1;
    s->blocked = s->undone = b->excused = false;
    return b->members.items[b->next].delivery;
}

// The call's own work is gone. If its transaction was lost, the reason may lie elsewhere.
static void settle_failure(transaction *t, bundle *b, const verdict *v) {
    const outer *s = t->session;
    const pg_error *e = &s->undone_by;
    bool lost = s->undone && e->kind;
    bool own = e->kind == PG_OWN || e->kind == PG_STOPPED;
    if (!lost || (t->source->options.own_commits && (own || v->outcome != OUTCOME_RETURNED)))
        fail_at(b, b->next, v);
    else if (!outer_blames_call(s, e))
        recover(t, b);
    else if (v->outcome == OUTCOME_RETURNED)
        blame(s, b, b->next, &(verdict){OUTCOME_FAILED, .reason = bytes_of(e->text)});
    else
        blame(s, b, b->next, v);
    if (s->undone)
        b->next = b->first;
}

void bundle_settle(transaction *t, const verdict *v) {
    bundle *b = bundle_of(t);
    fault f;
    // One that has run no SQL may have to be recorded all the same.
    if (v->outcome == OUTCOME_ACKNOWLEDGED && !b->excused && may_join_others(t) &&
        (t->sends.count || identity_is_shared(&b->members.items[b->next], 1)))
        bundle_join_others(t);
    verdict final =
        v->outcome == OUTCOME_ACKNOWLEDGED && !b->excused ? transaction_keep(t, &f) : *v;
    if (b->excused) {
        transaction_rollback(t);
    } else if (final.outcome != OUTCOME_ACKNOWLEDGED) {
        if (b->adopted && !t->writing)
            outer_rollback(t);
        transaction_rollback(t);
        settle_failure(t, b, &final);
    } else if (++b->next < b->end && is_full(t)) {
        end_at(b, b->next);
    }
    t->delivery = NULL;
}

static void commit_earlier(transaction *t, bundle *b) {
    if (!b->excused && b->first < b->next)
        b->excused = !commit(t, b);
}

void bundle_before_blocking(transaction *t) {
    bundle *b = bundle_of(t);
    if (!t->delivery)
        return;
    commit_earlier(t, b);
    t->session->blocked = true;
    if (b->excused)
        return;
    end_at(b, b->next + 1);
    give_back(t, b, b->end);
    t->session->several = false;
    t->source->bundle_size = 1;
}

bool bundle_await_earlier(transaction *t, fault *f) {
    bundle *b = bundle_of(t);
    if (!t->delivery)
        return true;
    if (t->source->options.strict || message_has(t->delivery->message, FIELD_GROUP_ID))
        commit_earlier(t, b);
    return !b->excused ||
           fault_set(f, FAULT_UNAVAILABLE, "work that came before this message was rolled back");
}

delivery *bundle_failure(transaction *t, const verdict **v) {
    bundle *b = bundle_of(t);
    if (!b->failed)
        return NULL;
    member *m = &b->members.items[b->end];
    // It may have failed on its own effects, as another host committed them.
    bool blamed = b->verdict.outcome == OUTCOME_FAILED || b->verdict.outcome == OUTCOME_REJECTED;
    if (blamed && identity_overtaken(t->source, m)) {
        b->next++;
        acknowledge(t, b, NULL);
        return NULL;
    }
    delivery *d = m->delivery;
    m->delivery = NULL;
    *v = &b->verdict;
    return d;
}

// Bundles double while they can, as far as the time allows.
static void choose_next_size(transaction *t, const bundle *b) {
    data_source *source = t->source;
    if (!b->first || t->session->blocked)
        return;
    size_t fitting = (size_t)(usual_ns(source) / (since_ns(t->session) / (int64_t)b->first + 1));
    size_t wanted = b->cut ? 2 * b->first : MAX(2 * b->first, source->bundle_size);
    source->bundle_size = MAX(MIN(MIN(wanted, fitting), MOST_MEMBERS), 1);
}

bundle_report bundle_end(transaction *t) {
    bundle *b = bundle_of(t);
    outer *s = t->session;
    give_back(t, b, b->first);
    if (b->holds_handover)
        handover_give(t->source->handover, NULL);
    b->holds_handover = false;
    choose_next_size(t, b);
    b->report.conflicts = s->conflicts;
    s->conflicts = s->tag = 0;
    if (!b->report.trouble.code)
        upkeep_if_due(t->source);
    return b->report;
}
