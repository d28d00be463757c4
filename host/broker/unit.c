#include "broker/unit.h"

#include "base/limit.h"
#include "broker/commit.h"
#include "broker/flight.h"
#include "broker/pending.h"
#include "broker/route.h"
#include "store/query.h"

#define FULL_SNOOZE_MS 250

static flight *flight_of(const unit *u) {
    return u->delivery ? FLIGHT_OF(u->delivery) : NULL;
}

static bool fresh(const unit *u, fault *f) {
    return !u->delivery || !flight_stale(flight_of(u)) ||
           fault_set(f, FAULT_UNAVAILABLE, "work that came before this message was rolled back");
}

// A savepoint that cannot be undone takes the whole transaction with it. The unit's delivery then
// answers for that, unless it has to make way for an undone message that comes before it.
static void undo_sql(unit *u) {
    broker *b = u->broker;
    fault f;
    if (!u->ruin.code && !store_lost(b->store) && store_savepoint_end(b->store, false, &f))
        return;
    store_rollback(b->store);
    broker_lock(b);
    flight *fl = flight_of(u);
    if (!flight_undo_lost(b, fl) && fl)
        fl->undo_count = b->undo_count;
    broker_unlock(b);
}

static void leave_writer(unit *u) {
    if (u->writing)
        store_release(u->broker->store);
    u->writing = false;
}

bool unit_write(unit *u, fault *f) {
    if (u->writing)
        return true;
    broker *b = u->broker;
    store_acquire(b->store);
    u->writing = true;
    // Only the writer's holder makes a delivery stale, so this needs no lock.
    if (!fresh(u, f)) {
        leave_writer(u);
        return false;
    }
    if (store_begin(b->store, f) && store_savepoint(b->store, f)) {
        u->footprint = footprint_begin(b);
        return true;
    }
    if (store_in_transaction(b->store))
        undo_sql(u);
    broker_stall(b, f);
    leave_writer(u);
    return false;
}

static bool blames_unit(const fault *f) {
    return f->code == FAULT_INVALID || f->code == FAULT_TOO_LARGE;
}

unit_loss unit_assess(unit *u, statement_owner owner, fault *why) {
    if (!u->writing)
        return LOST_STATEMENT;
    store *s = u->broker->store;
    int code = sqlite3_errcode(store_db(s)) & 0xFF;
    bool write_failed = footprint_write_failed(&u->footprint);
    // SQLite commits nothing more of a transaction that has met damage.
    if (code == SQLITE_CORRUPT && owner == LISTENERS_STATEMENT)
        fault_set(&u->ruin, FAULT_INVALID, "a table or index is damaged in the database file");
    else if (code == SQLITE_FULL && !write_failed)
        fault_set(why, FAULT_INVALID,
                  "the table has no rowid left: its AUTOINCREMENT has reached the largest integer");
    else if (code == SQLITE_CORRUPT || code == SQLITE_FULL || code == SQLITE_IOERR)
        query_fault(store_db(s), &u->ruin);
    if (write_failed && owner == LISTENERS_STATEMENT)
        footprint_blame(&u->footprint, &u->ruin);
    if (!u->ruin.code)
        return store_lost(s) ? LOST_TRANSACTION : LOST_STATEMENT;
    *why = u->ruin;
    return blames_unit(why) ? LOST_TRANSACTION : LOST_DATABASE;
}

bool unit_send(unit *u, message *m, fault *f) {
    if (u->sends.count && u->send_bytes + m->size > limits.batch_bytes) {
        free(m);
        return fault_set(f, FAULT_TOO_LARGE,
                         "one transaction's sends are larger than the limit of %zu bytes",
                         limits.batch_bytes);
    }
    u->send_bytes += m->size;
    ARRAY_PUSH(u->sends, m);
    return true;
}

// Whether the SQL so far can be kept.
static bool sql_sound(const unit *u, fault *f) {
    if (!u->writing)
        return true;
    store *s = u->broker->store;
    if (u->ruin.code) {
        *f = u->ruin;
        return false;
    }
    if (store_lost(s))
        return fault_set(f, FAULT_INVALID, "a statement rolled back the whole transaction");
    int broken = 0, highest;
    sqlite3_db_status(store_db(s), SQLITE_DBSTATUS_DEFERRED_FKS, &broken, &highest, 0);
    return !broken || fault_set(f, FAULT_INVALID, "a deferred FOREIGN KEY constraint failed");
}

// Work with no delivery has nothing to charge, and can wait for room.
static bool fits_on_disk(unit *u, fault *f) {
    if (footprint_fits(u->broker, u->writing ? &u->footprint : NULL, u->send_bytes, f))
        return true;
    if (!u->delivery)
        return false;
    f->code = FAULT_TOO_LARGE;
    if (u->writing)
        u->ruin = *f; // only a whole rollback gives back what it has taken of the WAL
    return false;
}

// A virtual table writes what it has held back now, and that can fail as a statement can.
static bool release_savepoint(unit *u, fault *f) {
    if (store_savepoint_end(u->broker->store, true, f))
        return true;
    if (unit_assess(u, LISTENERS_STATEMENT, f) != LOST_DATABASE && !blames_unit(f))
        f->code = FAULT_INVALID;
    return false;
}

// Makes the unit's work part of the open batch, unless something is against it. With `settle` its
// delivery is acknowledged.
static bool keep(unit *u, bool settle, fault *f) {
    broker *b = u->broker;
    flight *fl = settle ? flight_of(u) : NULL;
    if (!sql_sound(u, f))
        return false;
    broker_lock(b);
    bool kept = fresh(u, f) && fits_on_disk(u, f) &&
                (u->sends.count == 0 || route_admit(b, u->sends.items, u->sends.count,
                                                    fl ? fl->run->queue : NULL, true, f)) &&
                (!u->writing || release_savepoint(u, f));
    if (kept) {
        for (size_t i = 0; i < u->sends.count; i++)
            flight_output(b, fl, u->sends.items[i], false);
        u->sends.count = u->send_bytes = 0;
    }
    if (kept && fl) {
        fl->wrote = u->writing;
        flight_finish(fl, FATE_ACKNOWLEDGE);
    }
    broker_unlock(b);
    return kept;
}

// Undoes the work, still holding the writer.
static void discard(unit *u) {
    while (u->sends.count)
        free(u->sends.items[--u->sends.count]);
    u->send_bytes = 0;
    if (!u->writing)
        return;
    if (u->ruin.code && !blames_unit(&u->ruin))
        broker_stall(u->broker, &u->ruin);
    undo_sql(u);
    u->ruin.code = FAULT_NONE;
    // The transaction is open, and keeps other programs out until it ends.
    broker_lock(u->broker);
    pending_note(u->broker);
    broker_unlock(u->broker);
}

void unit_rollback(unit *u) {
    discard(u);
    leave_writer(u);
}

// What becomes of a delivery whose work could not be kept.
static verdict verdict_for(const fault *f) {
    verdict v = {OUTCOME_RETURNED, .reason = bytes_of(f->text), .delay_ms = FULL_SNOOZE_MS};
    if (f->code == FAULT_FULL)
        v.outcome = OUTCOME_SNOOZED;
    else if (blames_unit(f))
        v.outcome = OUTCOME_FAILED;
    return v;
}

outcome unit_settle(unit *u, const verdict *v, fault *f) {
    flight *fl = flight_of(u);
    verdict final = *v;
    if (v->outcome == OUTCOME_ACKNOWLEDGED) {
        // Work with no delivery cannot be run again, so it is not left waiting for the group.
        if (fl ? keep(u, true, f) : (!u->writing && !u->sends.count) || unit_commit(u, f)) {
            leave_writer(u);
            u->delivery = NULL;
            return OUTCOME_ACKNOWLEDGED;
        }
        final = verdict_for(f);
    } else if (u->ruin.code && (v->outcome != OUTCOME_FAILED || !blames_unit(&u->ruin))) {
        *f = u->ruin;
        final = verdict_for(f);
    } else {
        fault_set(f, FAULT_INVALID, "%.*s", BYTES_QUOTE(v->reason));
    }
    discard(u);
    if (fl) {
        broker_lock(u->broker);
        fresh(u, f);
        final.outcome = flight_settle(fl, &final);
        broker_unlock(u->broker);
    }
    leave_writer(u);
    u->delivery = NULL;
    return final.outcome;
}

// After a commit, nothing that the delivery follows can be undone any more.
static void anchor(unit *u) {
    if (u->delivery)
        flight_of(u)->follows = false;
}

bool unit_commit(unit *u, fault *f) {
    if (!unit_write(u, f) || !keep(u, false, f)) {
        unit_rollback(u);
        return false;
    }
    bool committed = commit_now(u->broker, f);
    if (committed)
        anchor(u);
    leave_writer(u);
    return committed;
}

bool unit_await_durable(unit *u, fault *f) {
    broker *b = u->broker;
    flight *fl = flight_of(u);
    if (!fl)
        return true;
    broker_lock(b);
    bool at_risk = fl->run->state != RUN_STORED || fl->follows;
    broker_unlock(b);
    if (!at_risk)
        return true;
    broker_write_alone(b);
    bool durable = fresh(u, f);
    if (durable)
        anchor(u);
    store_release(b->store);
    return durable;
}

void unit_free(unit *u) {
    unit_rollback(u);
    free(u->sends.items);
    *u = (unit){.broker = u->broker};
}
