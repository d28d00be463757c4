#include "transaction/transaction.h"

#include "base/limit.h"
#include "broker/work.h"
#include "transaction/database.h"
#include "transaction/flow.h"

static const database *database_of(const transaction *t) {
    return t->source ? &postgres_database : &sqlite_database;
}

void transaction_switch(transaction *t, data_source *source) {
    if (!t->source != !source) {
        database_of(t)->close(t);
        t->session = NULL;
    }
    t->source = source;
}

const flow_store *flow_store_of(const transaction *t) {
    return database_of(t)->flow;
}

static void leave_writer(transaction *t) {
    if (t->writing)
        database_of(t)->leave(t);
}

bool transaction_write(transaction *t, fault *f) {
    return t->writing || database_of(t)->begin(t, f);
}

bool transaction_run(transaction *t, statement *s) {
    t->in_statement = true;
    bool ran = database_of(t)->run(t, s);
    transaction_end_statement(t);
    return ran;
}

bool transaction_open_peek(transaction *t, bytes text, fault *f) {
    return t->in_statement = database_of(t)->open_peek(t, text, f);
}

void transaction_end_statement(transaction *t) {
    if (t->in_statement)
        database_of(t)->end_statement(t);
    t->in_statement = false;
}

bool transaction_claim_once(transaction *t, bytes identity, bytes key, int64_t keep_ms, bool *first,
                            fault *f) {
    return database_of(t)->claim_once(t, identity, key, keep_ms, first, f);
}

static bool is_own_fault(const fault *f) {
    return f->code == FAULT_INVALID || f->code == FAULT_TOO_LARGE;
}

transaction_loss transaction_assess(transaction *t, statement_owner owner, fault *why) {
    if (!t->writing)
        return LOST_STATEMENT;
    transaction_loss loss = database_of(t)->assess(t, owner, why);
    if (!t->ruin.code)
        return loss;
    *why = t->ruin;
    return is_own_fault(why) ? LOST_TRANSACTION : LOST_DATABASE;
}

bool transaction_send(transaction *t, message *m, fault *f) {
    if (t->sends.count && t->send_bytes + m->size > limits.batch_bytes) {
        free(m);
        return fault_set(f, FAULT_TOO_LARGE,
                         "one transaction's sends are larger than the limit of %zu bytes",
                         limits.batch_bytes);
    }
    t->send_bytes += m->size;
    ARRAY_PUSH(t->sends, m);
    return true;
}

static bool can_keep(transaction *t, fault *f) {
    if (t->in_statement)
        return fault_set(f, FAULT_INVALID, CUT_SHORT_REASON);
    if (t->ruin.code) {
        *f = t->ruin;
        return false;
    }
    return database_of(t)->check(t, f);
}

// A virtual table writes what it has held back now, and that can fail as a statement can.
static bool keep_sql(transaction *t, fault *f) {
    if (database_of(t)->keep(t, f))
        return true;
    if (transaction_assess(t, LISTENERS_STATEMENT, f) != LOST_DATABASE && !is_own_fault(f))
        f->code = FAULT_INVALID;
    return false;
}

static bool join_next_commit(transaction *t, bool acknowledge, fault *f) {
    work w = {t->delivery, t->sends.items, t->sends.count, acknowledge, .wrote = t->writing};
    bool kept = (!t->writing || (work_admit(t->broker, &w, f) && keep_sql(t, f))) &&
                work_keep(t->broker, &w, f);
    work_free(&w);
    return kept;
}

// Makes its work part of the next commit, unless something is against it. With `acknowledge`, that
// finishes its delivery.
static bool keep(transaction *t, bool acknowledge, fault *f) {
    if (!flow_write(t, f) || !can_keep(t, f) ||
        !(t->source ? database_of(t)->keep(t, f) : join_next_commit(t, acknowledge, f)))
        return false;
    t->sends.count = t->send_bytes = 0;
    flow_discard(t);
    return true;
}

// What becomes of a delivery whose work could not be kept.
static verdict verdict_for(const fault *f) {
    return (verdict){is_own_fault(f) ? OUTCOME_FAILED : OUTCOME_RETURNED,
                     .reason = bytes_of(f->text)};
}

verdict transaction_keep(transaction *t, fault *f) {
    if (!keep(t, true, f))
        return verdict_for(f);
    leave_writer(t);
    return (verdict){.outcome = OUTCOME_ACKNOWLEDGED};
}

// Undoes the work, still holding the writer.
static void discard(transaction *t) {
    transaction_end_statement(t);
    while (t->sends.count)
        free(t->sends.items[--t->sends.count]);
    t->send_bytes = 0;
    flow_discard(t);
    if (!t->writing)
        return;
    if (t->ruin.code && !is_own_fault(&t->ruin))
        broker_stall(t->broker, &t->ruin);
    database_of(t)->undo(t);
    t->ruin.code = FAULT_NONE;
}

void transaction_rollback(transaction *t) {
    discard(t);
    leave_writer(t);
}

outcome transaction_settle(transaction *t, const verdict *v, fault *f) {
    verdict final = *v;
    if (v->outcome == OUTCOME_ACKNOWLEDGED) {
        // Work with no delivery cannot be run again, so it is not left waiting for the group.
        if (t->delivery ? keep(t, true, f)
                        : (!t->writing && !t->sends.count && !t->timers.count) ||
                              transaction_commit(t, f)) {
            leave_writer(t);
            t->delivery = NULL;
            return OUTCOME_ACKNOWLEDGED;
        }
        final = verdict_for(f);
    } else if (t->ruin.code && (v->outcome != OUTCOME_FAILED || !is_own_fault(&t->ruin))) {
        *f = t->ruin;
        final = verdict_for(f);
    } else {
        fault_set(f, FAULT_INVALID, "%.*s", BYTES_QUOTE(v->reason));
    }
    discard(t);
    if (t->delivery)
        final.outcome = work_settle(t->broker, t->delivery, &final, f);
    leave_writer(t);
    t->delivery = NULL;
    return final.outcome;
}

bool transaction_commit(transaction *t, fault *f) {
    bool has_sends = t->sends.count > 0;
    if (!transaction_write(t, f) || !keep(t, false, f)) {
        transaction_rollback(t);
        return false;
    }
    bool committed = database_of(t)->commit(t, has_sends, f);
    leave_writer(t);
    return committed;
}

bool transaction_await_durable(transaction *t, fault *f) {
    if (t->source)
        return database_of(t)->await_durable(t, f);
    return !t->delivery || work_await_durable(t->broker, t->delivery, f);
}

bool transaction_take_conflict(transaction *t) {
    bool conflicted = t->source && database_of(t)->take_conflict(t);
    if (conflicted)
        transaction_rollback(t);
    return conflicted;
}

void transaction_free(transaction *t) {
    transaction_rollback(t);
    free(t->sends.items);
    free(t->timers.items);
    database_of(t)->close(t);
    *t = (transaction){.broker = t->broker};
}

bool transaction_migrations_pending(transaction *t, const migration_script *list, size_t count,
                                    bool *pending, fault *f) {
    *pending = false;
    return count == 0 || database_of(t)->migrations_pending(t, list, count, pending, f);
}

bool transaction_migrate(transaction *t, const migration_script *list, size_t count,
                         int64_t timeout_ms, fault *f) {
    return database_of(t)->migrate(t, list, count, timeout_ms, f);
}
