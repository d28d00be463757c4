// A transaction on the host's own file is a savepoint in the group's transaction, and holds the
// writer.
#include "broker/work.h"
#include "store/migration.h"
#include "store/once.h"
#include "store/query.h"
#include "store/store.h"
#include "transaction/database.h"
#include "transaction/sqlite/execute.h"
#include "transaction/sqlite/peek.h"
#include "transaction/sqlite/timers.h"
#include "transaction/transaction.h"

#include <assert.h>

static database_session *session_of(transaction *t) {
    if (!t->session)
        t->session = NEW(database_session);
    return t->session;
}

static void close_session(transaction *t) {
    if (t->session)
        free(t->session->withdrawals.items);
    free(t->session);
}

// What follows the handler's own work is no part of a long hold.
static void stop_timing(const transaction *t) {
    if (t->account)
        long_holds_end(writer_long_holds(t->account));
}

static void leave(transaction *t) {
    stop_timing(t);
    if (t->returns && *t->returns)
        writer_release_briefly(store_writer(store_of(t)));
    else
        writer_release(store_writer(store_of(t)));
    t->writing = false;
}

// A savepoint that cannot be undone takes the whole group's transaction with it.
static void undo(transaction *t) {
    store *s = store_of(t);
    if (!t->ruin.code && !store_lost(s) && store_savepoint_end(s, false, &(fault){0})) {
        work_note_open_transaction(t->broker);
        return;
    }
    store_rollback(s);
    work_undo_lost(t->broker, t->delivery);
}

static bool begin(transaction *t, fault *f) {
    store *s = store_of(t);
    writer_take_share(store_writer(s), t->account);
    t->writing = true;
    if (!work_is_fresh(t->delivery, f)) {
        leave(t);
        return false;
    }
    bool withdrawn = false;
    if (store_begin(s, f) && store_savepoint(s, f) && timers_claim(t, &withdrawn, f) &&
        !withdrawn) {
        session_of(t)->footprint = footprint_begin(t->broker);
        if (t->account)
            long_holds_begin(writer_long_holds(t->account));
        return true;
    }
    if (store_in_transaction(s))
        undo(t);
    if (withdrawn)
        fault_set(f, FAULT_UNAVAILABLE, "its timer has been cancelled or replaced");
    else
        broker_stall(t->broker, f);
    leave(t);
    return false;
}

static bool run(transaction *t, statement *s) {
    database_session *d = t->session;
    d->on_writer = !d->peek.reader;
    return execute_statement(d->on_writer ? store_sql(store_of(t)) : d->peek.reader, s);
}

static bool open_peek(transaction *t, bytes text, fault *f) {
    return peek_open(store_of(t), &session_of(t)->peek, text, t->writing, f);
}

static void end_statement(transaction *t) {
    if (t->session->on_writer)
        sql_finish(store_sql(store_of(t)));
    else
        peek_close(store_of(t), &t->session->peek);
    t->session->on_writer = false;
}

static_assert(KEEP_FOR_EVER == ONCE_FOR_EVER, "keep_ms is passed on as it is");

static bool claim_once(transaction *t, bytes identity, bytes key, int64_t keep_ms, bool *first,
                       fault *f) {
    return once_claim(store_once(store_of(t)), identity, key, keep_ms, first, f);
}

static bool forget_once(transaction *t, bytes identity, bytes key, fault *f) {
    return once_forget(store_once(store_of(t)), identity, key, f);
}

static transaction_loss assess(transaction *t, statement_owner owner, fault *why) {
    store *s = store_of(t);
    int code = sqlite3_errcode(store_db(s)) & 0xFF;
    bool write_failed = footprint_write_failed(&t->session->footprint);
    // SQLite commits nothing more of a transaction that has met damage.
    if (code == SQLITE_CORRUPT && owner == LISTENERS_STATEMENT)
        fault_set(&t->ruin, FAULT_INVALID, "a table or index is damaged in the database file");
    else if (code == SQLITE_FULL && !write_failed)
        fault_set(why, FAULT_INVALID,
                  "the table has no rowid left: its AUTOINCREMENT has reached the largest integer");
    else if (code == SQLITE_CORRUPT || code == SQLITE_FULL || code == SQLITE_IOERR)
        query_fault(store_db(s), &t->ruin);
    if (write_failed && owner == LISTENERS_STATEMENT)
        footprint_blame(&t->session->footprint, &t->ruin);
    return store_lost(s) ? LOST_TRANSACTION : LOST_STATEMENT;
}

static bool sql_sound(const transaction *t, fault *f) {
    store *s = store_of(t);
    if (store_lost(s))
        return fault_set(f, FAULT_INVALID, "a statement rolled back the whole transaction");
    int broken = 0, highest;
    sqlite3_db_status(store_db(s), SQLITE_DBSTATUS_DEFERRED_FKS, &broken, &highest, 0);
    return !broken || fault_set(f, FAULT_INVALID, "a deferred FOREIGN KEY constraint failed");
}

// Work with no delivery has nothing to charge, and can wait for room.
static bool fits_on_disk(transaction *t, fault *f) {
    if (footprint_fits(t->broker, t->writing ? &t->session->footprint : NULL, t->send_bytes, f))
        return true;
    if (!t->delivery)
        return false;
    f->code = FAULT_TOO_LARGE;
    if (t->writing)
        t->ruin = *f; // only a whole rollback gives back what it has taken of the WAL
    return false;
}

static bool check(transaction *t, fault *f) {
    return (!t->writing || sql_sound(t, f)) && fits_on_disk(t, f);
}

static bool keep(transaction *t, fault *f) {
    if (!store_savepoint_end(store_of(t), true, f))
        return false;
    timers_announce(t);
    return true;
}

// Goes to the back of the listener's line, so that the sessions ahead add their work to the same
// commit. The first to come round again makes it.
static bool share_commit(transaction *t, fault *f) {
    store *s = store_of(t);
    commit_watch watch;
    store_watch_commit(s, &watch);
    writer_release(store_writer(s));
    if (t->queues)
        t->queues(t, true);
    writer_take_share(store_writer(s), t->account);
    if (t->queues)
        t->queues(t, false);
    if (!watch.ended)
        return work_commit(t->broker, t->delivery, f);
    return watch.committed ||
           fault_set(f, FAULT_UNAVAILABLE, "the commit that it was to share was rolled back");
}

// Sends cannot wait: the broker would keep them even if the SQL were rolled back meanwhile.
static bool commit(transaction *t, bool has_sends, fault *f) {
    stop_timing(t);
    if (!has_sends && t->delivery && t->account &&
        writer_has_waiters(store_writer(store_of(t)), t->account))
        return share_commit(t, f);
    return work_commit(t->broker, t->delivery, f);
}

static migration *copy_migrations(const migration_script *list, size_t count) {
    migration *copy = memory_alloc(count * sizeof *copy);
    for (size_t i = 0; i < count; i++)
        copy[i] = (migration){list[i].name, list[i].text};
    return copy;
}

static bool migrations_pending(transaction *t, const migration_script *list, size_t count,
                               bool *pending, fault *f) {
    peek_pool *readers = store_peeks(store_of(t));
    sql *reader = peek_pool_borrow(readers, READ_QUICK, f);
    if (!reader)
        return false;
    migration *copy = copy_migrations(list, count);
    bool read = migration_pending(sql_db(reader), copy, count, pending, f);
    free(copy);
    peek_pool_return(readers, reader);
    return read;
}

static bool migrate(transaction *t, const migration_script *list, size_t count, int64_t timeout_ms,
                    fault *f) {
    migration *copy = copy_migrations(list, count);
    broker_write_alone(t->broker);
    bool applied = migration_apply(store_of(t), copy, count, timeout_ms, f);
    store_release(store_of(t));
    free(copy);
    return applied;
}

const database sqlite_database = {
    .begin = begin,
    .run = run,
    .open_peek = open_peek,
    .end_statement = end_statement,
    .claim_once = claim_once,
    .assess = assess,
    .check = check,
    .keep = keep,
    .commit = commit,
    .undo = undo,
    .leave = leave,
    .migrations_pending = migrations_pending,
    .migrate = migrate,
    .close = close_session,
    .flow = &(const flow_store){timers_write, forget_once, flow_read_own_steps, flow_store_own_step,
                                peek_open_cursor},
};
