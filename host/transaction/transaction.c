#include "transaction/transaction.h"

#include "base/limit.h"
#include "broker/work.h"
#include "store/query.h"
#include "store/store.h"

// A savepoint that cannot be undone takes the whole group's transaction with it.
static void undo_sql(transaction *t) {
    store *s = broker_store(t->broker);
    if (!t->ruin.code && !store_lost(s) && store_savepoint_end(s, false, &(fault){0})) {
        work_note_open_transaction(t->broker);
        return;
    }
    store_rollback(s);
    work_undo_lost(t->broker, t->delivery);
}

static writer *writer_of(const transaction *t) {
    return store_writer(broker_store(t->broker));
}

static void leave_writer(transaction *t) {
    if (t->writing && t->returns && *t->returns)
        writer_release_briefly(writer_of(t));
    else if (t->writing)
        writer_release(writer_of(t));
    t->writing = false;
}

void transaction_charge_to(transaction *t, const char *listener) {
    t->account = writer_account_of(writer_of(t), listener);
}

void transaction_end_turn(const transaction *t) {
    writer_end_turn(writer_of(t));
}

bool transaction_write(transaction *t, fault *f) {
    if (t->writing)
        return true;
    broker *b = t->broker;
    writer_take_share(writer_of(t), t->account);
    t->writing = true;
    if (!work_is_fresh(t->delivery, f)) {
        leave_writer(t);
        return false;
    }
    if (store_begin(broker_store(b), f) && store_savepoint(broker_store(b), f)) {
        t->footprint = footprint_begin(b);
        return true;
    }
    if (store_in_transaction(broker_store(b)))
        undo_sql(t);
    broker_stall(b, f);
    leave_writer(t);
    return false;
}

static bool is_own_fault(const fault *f) {
    return f->code == FAULT_INVALID || f->code == FAULT_TOO_LARGE;
}

transaction_loss transaction_assess(transaction *t, statement_owner owner, fault *why) {
    if (!t->writing)
        return LOST_STATEMENT;
    store *s = broker_store(t->broker);
    int code = sqlite3_errcode(store_db(s)) & 0xFF;
    bool write_failed = footprint_write_failed(&t->footprint);
    // SQLite commits nothing more of a transaction that has met damage.
    if (code == SQLITE_CORRUPT && owner == LISTENERS_STATEMENT)
        fault_set(&t->ruin, FAULT_INVALID, "a table or index is damaged in the database file");
    else if (code == SQLITE_FULL && !write_failed)
        fault_set(why, FAULT_INVALID,
                  "the table has no rowid left: its AUTOINCREMENT has reached the largest integer");
    else if (code == SQLITE_CORRUPT || code == SQLITE_FULL || code == SQLITE_IOERR)
        query_fault(store_db(s), &t->ruin);
    if (write_failed && owner == LISTENERS_STATEMENT)
        footprint_blame(&t->footprint, &t->ruin);
    if (!t->ruin.code)
        return store_lost(s) ? LOST_TRANSACTION : LOST_STATEMENT;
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

// Whether the SQL so far can be kept.
static bool sql_sound(const transaction *t, fault *f) {
    if (!t->writing)
        return true;
    store *s = broker_store(t->broker);
    if (t->ruin.code) {
        *f = t->ruin;
        return false;
    }
    if (store_lost(s))
        return fault_set(f, FAULT_INVALID, "a statement rolled back the whole transaction");
    int broken = 0, highest;
    sqlite3_db_status(store_db(s), SQLITE_DBSTATUS_DEFERRED_FKS, &broken, &highest, 0);
    return !broken || fault_set(f, FAULT_INVALID, "a deferred FOREIGN KEY constraint failed");
}

// Work with no delivery has nothing to charge, and can wait for room.
static bool fits_on_disk(transaction *t, fault *f) {
    if (footprint_fits(t->broker, t->writing ? &t->footprint : NULL, t->send_bytes, f))
        return true;
    if (!t->delivery)
        return false;
    f->code = FAULT_TOO_LARGE;
    if (t->writing)
        t->ruin = *f; // only a whole rollback gives back what it has taken of the WAL
    return false;
}

// A virtual table writes what it has held back now, and that can fail as a statement can.
static bool release_savepoint(transaction *t, fault *f) {
    if (store_savepoint_end(broker_store(t->broker), true, f))
        return true;
    if (transaction_assess(t, LISTENERS_STATEMENT, f) != LOST_DATABASE && !is_own_fault(f))
        f->code = FAULT_INVALID;
    return false;
}

// Makes its work part of the next commit, unless something is against it. With `acknowledge`, that
// finishes its delivery.
static bool keep(transaction *t, bool acknowledge, fault *f) {
    work w = {t->delivery, t->sends.items, t->sends.count, acknowledge, .wrote = t->writing};
    bool kept = sql_sound(t, f) && fits_on_disk(t, f) &&
                (!t->writing || (work_admit(t->broker, &w, f) && release_savepoint(t, f))) &&
                work_keep(t->broker, &w, f);
    work_free(&w);
    if (kept)
        t->sends.count = t->send_bytes = 0;
    return kept;
}

// Undoes the work, still holding the writer.
static void discard(transaction *t) {
    while (t->sends.count)
        free(t->sends.items[--t->sends.count]);
    t->send_bytes = 0;
    if (!t->writing)
        return;
    if (t->ruin.code && !is_own_fault(&t->ruin))
        broker_stall(t->broker, &t->ruin);
    undo_sql(t);
    t->ruin.code = FAULT_NONE;
}

void transaction_rollback(transaction *t) {
    discard(t);
    leave_writer(t);
}

// What becomes of a delivery whose work could not be kept.
static verdict verdict_for(const fault *f) {
    return (verdict){is_own_fault(f) ? OUTCOME_FAILED : OUTCOME_RETURNED,
                     .reason = bytes_of(f->text)};
}

outcome transaction_settle(transaction *t, const verdict *v, fault *f) {
    verdict final = *v;
    if (v->outcome == OUTCOME_ACKNOWLEDGED) {
        // Work with no delivery cannot be run again, so it is not left waiting for the group.
        if (t->delivery ? keep(t, true, f)
                        : (!t->writing && !t->sends.count) || transaction_commit(t, f)) {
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
    if (!transaction_write(t, f) || !keep(t, false, f)) {
        transaction_rollback(t);
        return false;
    }
    bool committed = work_commit(t->broker, t->delivery, f);
    leave_writer(t);
    return committed;
}

bool transaction_await_durable(transaction *t, fault *f) {
    return !t->delivery || work_await_durable(t->broker, t->delivery, f);
}

void transaction_free(transaction *t) {
    transaction_rollback(t);
    free(t->sends.items);
    *t = (transaction){.broker = t->broker};
}
