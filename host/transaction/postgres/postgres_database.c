// A handler's transaction on a data source is a stretch of the outer one.
#include "base/clock.h"
#include "postgres/listener_sql.h"
#include "postgres/sends.h"
#include "transaction/database.h"
#include "transaction/postgres/bundle.h"
#include "transaction/postgres/flow.h"
#include "transaction/postgres/outer.h"

#define CLAIM_ONCE_SQL                                                                             \
    "INSERT INTO moonbean.once AS o VALUES ($1, sha256($2),"                                       \
    " clock_timestamp() + ($3::int8 + $4::int8) * interval '1 ms')"                                \
    " ON CONFLICT (listener, key) DO UPDATE SET expires_at = excluded.expires_at"                  \
    " WHERE o.expires_at <= clock_timestamp() + $3::int8 * interval '1 ms'"

static bool begin(transaction *t, fault *f) {
    outer *s = outer_of(t);
    // Running one of the others again would repeat what it has already done.
    bool repeatable = t->delivery && !s->blocked && !t->source->options.own_commits;
    bundle_join_others(t);
    if (!outer_open(t, repeatable))
        return pg_error_fault(&s->undone_by, f);
    s->connection->tag = s->tag;
    return t->writing = true;
}

static bool run(transaction *t, statement *st) {
    outer *s = t->session;
    pg_error e;
    if (s->reader)
        return pg_listener_peek(s->reader, st, &e);
    // Only a statement that is waited for is known to be the one that conflicts.
    if (s->starved && st->shape == SHAPE_NOTHING)
        st->shape = SHAPE_CHANGES;
    if (pg_listener_run(s->connection, st, &e))
        return true;
    if (s->starved && e.kind == PG_CONFLICT)
        buffer_append(&s->starving_statement, st->text);
    return outer_fail(t, &e, &(fault){0});
}

static bool open_peek(transaction *t, bytes text, fault *f) {
    (void)text;
    outer *s = outer_of(t);
    pg_error e;
    s->reader = pg_take(t->source->options.server, PG_FOR_READING, NULL, &e);
    return s->reader || pg_error_fault(&e, f);
}

static void end_statement(transaction *t) {
    outer *s = t->session;
    pg_listener_end(s->reader ? s->reader : s->connection);
    pg_release(s->reader);
    s->reader = NULL;
}

static bool claim_once(transaction *t, bytes identity, bytes key, int64_t keep_ms, bool *first,
                       fault *f) {
    pg_error e;
    pg_rows *rows =
        pg_query(t->session->connection, CLAIM_ONCE_SQL,
                 PG_VALUES(PG_BYTES(identity), PG_BYTES(key), PG_INTEGER(clock_advanced_ms()),
                           keep_ms == KEEP_FOR_EVER ? PG_NULL : PG_INTEGER(keep_ms)),
                 &e);
    if (!rows)
        return outer_fail(t, &e, f);
    *first = pg_changes(rows) > 0;
    pg_rows_free(rows);
    t->source->expiring_keys += keep_ms != KEEP_FOR_EVER;
    return true;
}

static transaction_loss assess(transaction *t, statement_owner owner, fault *why) {
    (void)owner;
    const outer *s = t->session;
    if (!s->loss.kind)
        return LOST_STATEMENT;
    if (outer_blames_call(s, &s->loss))
        return LOST_TRANSACTION;
    pg_error_fault(&s->loss, why);
    return LOST_DATABASE;
}

static bool check(transaction *t, fault *f) {
    const outer *s = outer_of(t);
    if (s->loss.kind)
        return pg_error_fault(&s->loss, f);
    for (size_t i = 0; i < t->sends.count; i++)
        if (!pg_sends_check(t->source->options.server, t->sends.items[i], f))
            return false;
    return true;
}

static bool keep(transaction *t, fault *f) {
    (void)f;
    outer *s = t->session;
    for (size_t i = 0; i < t->sends.count; i++)
        ARRAY_PUSH(s->sends, t->sends.items[i]);
    s->send_bytes += t->send_bytes;
    flow_keep(t);
    return true;
}

static bool commit(transaction *t, bool has_sends, fault *f) {
    (void)has_sends;
    if (outer_commit(t))
        return true;
    const pg_error *e = &t->session->undone_by;
    t->commit_error = pg_listener_error(e);
    // The message is a withdrawn timer's.
    return identity_taken(e) ? fault_set(f, FAULT_UNAVAILABLE, "%s", e->text)
                             : pg_error_fault(e, f);
}

static bool take_conflict(transaction *t) {
    outer *s = outer_of(t);
    if (s->loss.kind == PG_CONFLICT)
        outer_rollback(t);
    bool conflicted = s->undone && s->undone_by.kind == PG_CONFLICT;
    if (conflicted)
        s->undone_by.kind = PG_FINE;
    return conflicted;
}

static void leave(transaction *t) {
    t->writing = false;
}

static void close_session(transaction *t) {
    if (!t->session)
        return;
    bundle_free(t);
    free(t->session->sends.items);
    free(t->session);
}

const database postgres_database = {
    .begin = begin,
    .run = run,
    .open_peek = open_peek,
    .end_statement = end_statement,
    .claim_once = claim_once,
    .assess = assess,
    .check = check,
    .keep = keep,
    .commit = commit,
    .undo = outer_rollback,
    .leave = leave,
    .await_durable = bundle_await_earlier,
    .take_conflict = take_conflict,
    .close = close_session,
    .flow = &postgres_flow,
};
