#include "postgres/connection.h"

#include "postgres/prepared.h"

static void queue(pg_connection *c, const char *sql, pg_values values, owed_answer answer) {
    prepared_queue(pipeline_of(c), sql, values, answer);
    pipeline_pace(pipeline_of(c));
}

void pg_send(pg_connection *c, const char *sql, pg_values values) {
    queue(c, sql, values, (owed_answer){.kind = OWED_OUTCOME});
}

void pg_ask(pg_connection *c, const char *sql, pg_values values, pg_rows **rows) {
    *rows = NULL;
    queue(c, sql, values, (owed_answer){OWED_RESULT, .result = rows});
}

void pg_begin(pg_connection *c, pg_isolation isolation) {
    static const char *const begins[] = {
        [PG_SERIALIZABLE] = "BEGIN ISOLATION LEVEL SERIALIZABLE",
        [PG_REPEATABLE_READ] = "BEGIN ISOLATION LEVEL REPEATABLE READ",
        [PG_READ_COMMITTED] = "BEGIN ISOLATION LEVEL READ COMMITTED",
        [PG_READ_ONLY] = "BEGIN ISOLATION LEVEL READ COMMITTED READ ONLY",
    };
    pipeline *p = pipeline_of(c);
    c->savepoints = 0;
    c->lingers = false;
    p->transactions++;
    p->read_only = isolation == PG_READ_ONLY;
    pg_send(c, begins[isolation], PG_NO_VALUES);
    prepared_make_room(p, true);
    for (size_t i = 0; i < p->preamble.count; i++)
        pg_send(c, p->preamble.items[i], PG_NO_VALUES);
}

pg_rows *pg_query(pg_connection *c, const char *sql, pg_values values, pg_error *e) {
    pg_rows *rows;
    pg_ask(c, sql, values, &rows);
    if (pg_await(c, e))
        return rows;
    pg_rows_free(rows);
    return NULL;
}

bool pg_execute(pg_connection *c, const char *sql, pg_values values, pg_error *e) {
    pg_send(c, sql, values);
    return pg_await(c, e);
}

static PGTransactionStatusType status_of(const pg_connection *c) {
    return pg_lost(c) ? PQTRANS_UNKNOWN : libpq.PQtransactionStatus(pipeline_of(c)->conn);
}

bool pg_in_transaction(const pg_connection *c) {
    return !pg_failure(c) && !pg_lost(c) && (pg_busy(c) || status_of(c) == PQTRANS_INTRANS);
}

bool pg_commit(pg_connection *c, pg_error *e) {
    pg_rows *outcome = pg_query(c, "COMMIT", PG_NO_VALUES, e);
    bool committed = outcome && strcmp(libpq.PQcmdStatus(outcome), "COMMIT") == 0;
    if (outcome && !committed)
        pg_error_set(e, PG_OWN, "a statement that failed has rolled back the transaction");
    // The cancellation may have come too late.
    if (!outcome && e->kind == PG_STOPPED)
        e->kind = PG_LOST;
    pg_rows_free(outcome);
    if (!committed)
        pg_rollback(c);
    return committed;
}

void pg_rollback(pg_connection *c) {
    pg_error e;
    pg_await(c, &e);
    if (status_of(c) != PQTRANS_IDLE && !pg_execute(c, "ROLLBACK", PG_NO_VALUES, &e))
        pipeline_abandon(pipeline_of(c), &e);
}
