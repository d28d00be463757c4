#include "transaction/postgres/group.h"

#include "base/clock.h"
#include "broker/work.h"
#include "transaction/postgres/flow.h"
#include "transaction/postgres/identity.h"
#include "transaction/postgres/upkeep.h"
#include "transaction/transaction.h"

#include <sys/param.h>

#define MOST_MEMBERS 1024
#define MOST_BYTES ((size_t)4 << 20) // of messages, and again of sends
// A group is sized to hold its locks for about this long, and for so many round trips more.
#define USUAL_NS (20 * NS_PER_MS)
#define USUAL_ROUND_TRIPS 16
// Past 64, the server's other sessions slow down.
#define MOST_SAVEPOINTS 48
#define SHRINKING 4

// The members, by position:
//
//   0 .. first      acknowledged
//   first .. next   their work is in the open transaction; `next` is being called
//   next .. end     yet to be called
//   end             has failed, if `failed`
//   .. count        go back to the queue. One that has been settled has no delivery
typedef struct group {
    ARRAY(member) members;
    size_t first, next, end;
    bool looked; // for repeats
    bool failed;
    verdict verdict; // of that failure
    buffer reason, trace;
    bool excused;     // the call in progress follows work that could not be committed
    bool cut;         // it has ended early, and the next may as well
    int64_t began_ns; // when its calls began
    ARRAY(settlement) settlements;
    group_report report;
} group;

static group *group_of(transaction *t) {
    outer *s = outer_of(t);
    return s->group ? s->group : (s->group = NEW(group));
}

void group_free(transaction *t) {
    group *g = t->session->group;
    if (!g)
        return;
    free(g->members.items);
    free(g->settlements.items);
    buffer_free(&g->reason);
    buffer_free(&g->trace);
    free(g);
}

bool group_take(transaction *t, consumer *c, bool *filled) {
    group *g = group_of(t);
    const data_source_options *o = &t->source->options;
    size_t most = o->own_commits || o->batches ? 1 : t->source->group_size, size = 0;
    g->members.count = 0;
    delivery *d = NULL;
    while (g->members.count < most && size < MOST_BYTES && (d = consumer_take_after(c, d))) {
        ARRAY_PUSH(g->members, (member){.delivery = d});
        size += d->message->size;
    }
    *filled = d;
    g->first = g->next = 0;
    g->end = g->members.count;
    g->looked = g->failed = g->cut = false;
    g->report = (group_report){0};
    return g->members.count > 0;
}

// Nothing from this position on is to be committed.
static void end_at(group *g, size_t position) {
    g->end = position;
    g->failed = false;
    g->cut = true;
}

static void fail_at(group *g, size_t position, const verdict *v) {
    end_at(g, position);
    g->failed = true;
    g->reason.len = g->trace.len = 0;
    buffer_append(&g->reason, v->reason);
    buffer_append(&g->trace, v->trace);
    g->verdict = *v;
    g->verdict.reason = buffer_bytes(&g->reason);
    g->verdict.trace = buffer_bytes(&g->trace);
}

static void give_up(group *g) {
    g->next = g->end = g->first;
    g->failed = false;
}

static void give_back(transaction *t, group *g, size_t from) {
    for (member *m = g->members.items + from; m < g->members.items + g->members.count; m++) {
        if (m->delivery)
            work_settle(t->broker, m->delivery, &(verdict){.outcome = OUTCOME_RETURNED},
                        &(fault){0});
        m->delivery = NULL;
    }
}

static void note_trouble(group *g, const pg_error *e) {
    pg_error_fault(e, &g->report.trouble);
    give_up(g);
}

// A statement's error may be due to what earlier calls have left in the transaction, if only its
// now(). So it counts only for a call that has had the transaction from the start.
static void blame(const outer *s, group *g, size_t position, const verdict *failure) {
    bool follows_calls = false;
    for (size_t i = g->first; i < position; i++)
        follows_calls |= !g->members.items[i].repeats;
    const pg_error *e = &s->undone_by;
    if (follows_calls && *e->sqlstate && strcmp(e->sqlstate, QUERY_CANCELED) != 0)
        end_at(g, position);
    else
        fail_at(g, position, failure);
}

// The error came with the commit, as that of a deferred constraint does, and names no culprit.
static void narrow_down(group *g, const verdict *failure) {
    size_t suspects = 0, last = g->first;
    for (size_t i = g->first; i < g->next; i++) {
        if (!g->members.items[i].repeats) {
            suspects++;
            last = i;
        }
    }
    if (suspects == 1)
        fail_at(g, last, failure);
    else
        end_at(g, g->first + (g->next - g->first) / 2);
}

// Acts on an error that has lost the transaction, and is not that of the call in progress.
static void recover(transaction *t, group *g) {
    const pg_error *e = &t->session->undone_by;
    verdict failure = {OUTCOME_FAILED, .reason = bytes_of(e->text)};
    if (e->kind == PG_CONFLICT || identity_taken(e)) {
        // A long transaction may never win against a program that takes no turns.
        if (t->session->turn)
            t->source->group_size = MAX((g->end - g->first) / SHRINKING, 1);
        give_up(g);
    } else if (e->kind == PG_LOST || e->kind == PG_DENIED || e->tag == TAG_OWN) {
        note_trouble(g, e);
    } else if (e->tag == TAG_COMMIT) {
        narrow_down(g, &failure);
    } else if (e->kind == PG_STOPPED) {
        // A later call ran out of time while waiting for this one's write. Neither need be slow.
        end_at(g, e->tag);
    } else {
        blame(t->session, g, e->tag - 1, &failure);
    }
    g->next = g->first;
}

static void acknowledge(transaction *t, group *g, confirm *stored) {
    g->settlements.count = 0;
    for (member *m = g->members.items + g->first; m < g->members.items + g->next; m++) {
        ARRAY_PUSH(g->settlements, (settlement){m->delivery, {.outcome = OUTCOME_ACKNOWLEDGED}});
        g->report.repeats += m->repeats;
        g->report.acknowledged += m->repeats ? 0 : delivery_count_kept(m->delivery);
        m->delivery = NULL;
    }
    submission all = {.settlements = g->settlements.items,
                      .settlement_count = g->settlements.count,
                      .confirm = stored};
    broker_submit(t->broker, &all, &(fault){0});
    g->first = g->next;
}

// Commits the calls that have ended.
static bool commit(transaction *t, group *g) {
    outer *s = t->session;
    member *members = g->members.items + g->first;
    size_t count = g->next - g->first;
    if (t->source->options.own_commits ||
        (!s->connection && !s->sends.count && !pg_timers_any(&s->timers) &&
         !identity_is_shared(members, count))) {
        acknowledge(t, g, NULL);
        return true;
    }
    bool open = outer_open(t, true), in_ledger = open && identity_record(t, members, count);
    if (open)
        flow_finish(t, members, count);
    if (!open || !outer_commit(t)) {
        recover(t, g);
        return false;
    }
    g->report.commits++;
    acknowledge(t, g, in_ledger ? ledger_await_store(t->source->ledger, s->entry) : NULL);
    return true;
}

static bool await_durable(transaction *t, const group *g) {
    ARRAY(delivery *) all = {0};
    for (size_t i = 0; i < g->members.count; i++)
        for (delivery *d = g->members.items[i].delivery; d; d = d->companion)
            ARRAY_PUSH(all, d);
    bool durable = work_await_all_durable(t->broker, all.items, all.count, &(fault){0});
    free(all.items);
    return durable;
}

static void look(transaction *t, group *g) {
    pg_error e;
    g->looked = true;
    if (!await_durable(t, g))
        give_up(g);
    else if (!identity_look(t->source, g->members.items, g->end, &e) ||
             !flow_look(t->source, g->members.items, g->end, &e))
        note_trouble(g, &e);
    for (size_t i = 0; i < g->end; i++) {
        const member *m = &g->members.items[i];
        if (m->repeats && m->repeats < m->messages)
            fail_at(g, i, &(verdict){OUTCOME_FAILED, .split = true});
    }
    g->began_ns = clock_monotonic_ns();
}

delivery *group_next(transaction *t) {
    group *g = group_of(t);
    outer *s = t->session;
    if (!g->looked)
        look(t, g);
    for (;;) {
        while (g->next < g->end && g->members.items[g->next].repeats)
            g->next++;
        if (g->next < g->end && flow_awaits_withdrawal(t, g->members.items[g->next].delivery))
            end_at(g, g->next);
        if (g->next < g->end)
            break;
        if (g->first == g->next)
            return NULL;
        commit(t, g);
    }
    s->several = g->end - g->first > 1;
    s->tag = g->next + 1;
    s->blocked = s->undone = g->excused = false;
    return g->members.items[g->next].delivery;
}

static int64_t usual_ns(const data_source *source) {
    return USUAL_NS + USUAL_ROUND_TRIPS * source->round_trip_ns;
}

// When its work on the server began, which leaves out the wait for a turn.
static int64_t since_ns(const outer *s) {
    return clock_monotonic_ns() - MAX(s->group->began_ns, s->began_ns);
}

static bool is_full(const transaction *t) {
    const outer *s = t->session;
    const pg_connection *c = s->connection;
    return (c && (c->lingers || c->savepoints >= MOST_SAVEPOINTS)) || s->send_bytes >= MOST_BYTES ||
           since_ns(s) > 2 * usual_ns(t->source);
}

// The call's own work is gone. If its transaction was lost, the reason may lie elsewhere.
static void settle_failure(transaction *t, group *g, const verdict *v) {
    const outer *s = t->session;
    const pg_error *e = &s->undone_by;
    bool lost = s->undone && e->kind;
    bool own = e->kind == PG_OWN || e->kind == PG_STOPPED;
    if (!lost || (t->source->options.own_commits && (own || v->outcome != OUTCOME_RETURNED)))
        fail_at(g, g->next, v);
    else if (!outer_blames_call(s, e))
        recover(t, g);
    else if (v->outcome == OUTCOME_RETURNED)
        blame(s, g, g->next, &(verdict){OUTCOME_FAILED, .reason = bytes_of(e->text)});
    else
        blame(s, g, g->next, v);
    if (s->undone)
        g->next = g->first;
}

void group_settle(transaction *t, const verdict *v) {
    group *g = group_of(t);
    fault f;
    verdict final =
        v->outcome == OUTCOME_ACKNOWLEDGED && !g->excused ? transaction_keep(t, &f) : *v;
    if (g->excused) {
        transaction_rollback(t);
    } else if (final.outcome != OUTCOME_ACKNOWLEDGED) {
        transaction_rollback(t);
        settle_failure(t, g, &final);
    } else if (++g->next < g->end && is_full(t)) {
        end_at(g, g->next);
    }
    t->delivery = NULL;
}

static void commit_earlier(transaction *t, group *g) {
    if (!g->excused && g->first < g->next)
        g->excused = !commit(t, g);
}

void group_before_blocking(transaction *t) {
    group *g = group_of(t);
    if (!t->delivery)
        return;
    commit_earlier(t, g);
    t->session->blocked = true;
    if (g->excused)
        return;
    end_at(g, g->next + 1);
    give_back(t, g, g->end);
    t->session->several = false;
    t->source->group_size = 1;
}

bool group_await_earlier(transaction *t, fault *f) {
    group *g = group_of(t);
    if (!t->delivery)
        return true;
    if (t->source->options.strict || message_has(t->delivery->message, FIELD_GROUP_ID))
        commit_earlier(t, g);
    return !g->excused ||
           fault_set(f, FAULT_UNAVAILABLE, "work that came before this message was rolled back");
}

delivery *group_failure(transaction *t, const verdict **v) {
    group *g = group_of(t);
    if (!g->failed)
        return NULL;
    member *m = &g->members.items[g->end];
    // It may have failed on its own effects, as another host committed them.
    bool blamed = g->verdict.outcome == OUTCOME_FAILED || g->verdict.outcome == OUTCOME_REJECTED;
    if (blamed && identity_overtaken(t->source, m)) {
        g->next++;
        acknowledge(t, g, NULL);
        return NULL;
    }
    delivery *d = m->delivery;
    m->delivery = NULL;
    *v = &g->verdict;
    return d;
}

// Groups double while they can, as far as the time allows.
static void choose_next_size(transaction *t, const group *g) {
    data_source *source = t->source;
    if (!g->first || t->session->blocked)
        return;
    size_t fitting = (size_t)(usual_ns(source) / (since_ns(t->session) / (int64_t)g->first + 1));
    size_t wanted = g->cut ? 2 * g->first : MAX(2 * g->first, source->group_size);
    source->group_size = MAX(MIN(MIN(wanted, fitting), MOST_MEMBERS), 1);
}

group_report group_end(transaction *t) {
    group *g = group_of(t);
    outer *s = t->session;
    give_back(t, g, g->first);
    choose_next_size(t, g);
    g->report.conflicts = s->conflicts;
    s->conflicts = s->tag = 0;
    if (!g->report.trouble.code)
        upkeep_if_due(t->source);
    return g->report;
}
