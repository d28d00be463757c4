#include "transaction/postgres/outer.h"

#include "base/clock.h"
#include "postgres/schema.h"
#include "postgres/sends.h"

#include <sys/param.h>

// The watchdog stops a call first. The server's limit is for writes that no call is waiting for.
#define STATEMENT_GRACE_MS 100
// A host that has vanished holds its locks for this long past the timeout.
#define IDLE_GRACE_MS 5000
// Finding a deadlock takes the server a second, so a transaction that can take a turn, or shrink,
// gives up first.
#define LOCK_WAIT_MS 100
// A connection may have died while it was idle in the pool.
#define TRIES_TO_OPEN 3
#define ROUND_TRIP_DRIFT 16

#define OPEN_SQL                                                                                   \
    "SELECT pg_advisory_xact_lock($1::int8), pg_advisory_xact_lock_shared($2::int8),"              \
    " set_config('statement_timeout', least($3::int8, nullif(1000 * extract(epoch FROM"            \
    " current_setting('statement_timeout')::interval), 0)::int8)::text, true),"                    \
    " set_config('idle_in_transaction_session_timeout', $4::int8::text, true),"                    \
    " set_config('lock_timeout', coalesce($5::int8::text, current_setting('lock_timeout')), true)"

outer *outer_of(transaction *t) {
    if (!t->session)
        t->session = NEW(outer);
    return t->session;
}

pg_connection *outer_connect(const data_source *source, pg_error *e) {
    pg_connection *c = pg_take(source->options.server, PG_FOR_WRITING, NULL, e);
    if (c && pg_schema_ensure(c, e)) {
        c->tag = TAG_OWN;
        c->patience_ms = MIN(source->options.timeout_ms, INT32_MAX) + PG_PATIENCE_MS;
        return c;
    }
    pg_release(c);
    return NULL;
}

static bool is_serial(const transaction *t) {
    return t->source->options.isolation != PG_READ_COMMITTED;
}

// Whether it would rather conflict than wait long for a lock.
static bool is_impatient(const transaction *t) {
    return t->session->several || (!t->session->turn && is_serial(t));
}

static void note_round_trip(data_source *source, int64_t took_ns) {
    int64_t known_ns = source->round_trip_ns;
    source->round_trip_ns =
        known_ns ? MIN(took_ns, known_ns + known_ns / ROUND_TRIP_DRIFT) : took_ns;
}

// It waits for the answer, since the ledger counts on the locks being held before COMMIT is sent.
static bool begin_on(transaction *t, pg_connection *c) {
    outer *s = t->session;
    data_source *source = t->source;
    int64_t timeout_ms = MIN(source->options.timeout_ms, INT32_MAX - IDLE_GRACE_MS);
    int64_t lock_wait_ms = MIN(LOCK_WAIT_MS, timeout_ms / 4 + 1), asked_ns = clock_monotonic_ns();
    arc4random_buf(&s->entry, sizeof s->entry);
    s->entry |= 1;
    turns_begin(source->turns, s->turn, c, source->options.isolation);
    pg_send(c, OPEN_SQL,
            PG_VALUES(PG_INTEGER(s->entry), PG_INTEGER(ledger_store(source->ledger)),
                      PG_INTEGER(timeout_ms + STATEMENT_GRACE_MS),
                      PG_INTEGER(timeout_ms + IDLE_GRACE_MS),
                      is_impatient(t) ? PG_INTEGER(lock_wait_ms) : PG_NULL));
    if (!pg_await(c, &s->loss))
        return false;
    s->began_ns = clock_monotonic_ns();
    if (!s->turn)
        note_round_trip(source, s->began_ns - asked_ns);
    return true;
}

static void release(transaction *t) {
    outer *s = t->session;
    pg_release(s->connection);
    s->connection = NULL;
    turns_leave(t->source->turns, s->turn);
}

bool outer_open(transaction *t, bool repeatable) {
    outer *s = outer_of(t);
    if (s->connection)
        return true;
    turn least = repeatable || !is_serial(t) ? TURN_NONE : TURN_IN_LISTENER;
    s->turn = turns_enter(t->source->turns, least);
    s->starved = s->turn && turns_starved(t->source->turns);
    for (int tries = 0; tries < TRIES_TO_OPEN; tries++) {
        pg_connection *c = outer_connect(t->source, &s->loss);
        if (!c)
            break;
        if (begin_on(t, c)) {
            s->connection = c;
            s->loss.kind = PG_FINE;
            return true;
        }
        pg_release(c);
        if (strcmp(s->loss.sqlstate, LOCK_NOT_AVAILABLE) == 0)
            s->turn = turns_narrow(t->source->turns, s->turn);
    }
    if (s->loss.kind != PG_DENIED)
        s->loss.kind = PG_LOST;
    release(t);
    outer_rollback(t);
    return false;
}

static void note_loss(transaction *t, const pg_error *e) {
    outer *s = t->session;
    if (s->loss.kind)
        return;
    s->loss = *e;
    if (is_impatient(t) && strcmp(e->sqlstate, LOCK_NOT_AVAILABLE) == 0)
        s->loss.kind = PG_CONFLICT;
}

bool outer_fail(transaction *t, const pg_error *e, fault *f) {
    outer *s = t->session;
    const pg_error *earlier = pg_failure(s->connection);
    bool gave_up = is_impatient(t) && strcmp(e->sqlstate, LOCK_NOT_AVAILABLE) == 0;
    if (e->kind != PG_OWN || gave_up || !pg_in_transaction(s->connection))
        note_loss(t, earlier ? earlier : e);
    return pg_error_fault(s->loss.kind ? &s->loss : e, f);
}

bool outer_blames_call(const outer *s, const pg_error *e) {
    return (e->kind == PG_OWN || e->kind == PG_STOPPED) && e->tag == s->tag;
}

static void drop_sends(outer *s) {
    while (s->sends.count)
        free(s->sends.items[--s->sends.count]);
    s->send_bytes = 0;
    pg_timers_clear(&s->timers);
}

void outer_move(outer *from, outer *to) {
    outer spare = *to;
    to->connection = from->connection;
    to->turn = from->turn;
    to->starved = from->starved;
    to->entry = from->entry;
    to->began_ns = from->began_ns;
    to->sends = from->sends;
    to->timers = from->timers;
    to->send_bytes = from->send_bytes;
    from->connection = NULL;
    from->sends = spare.sends;
    from->timers = spare.timers;
    from->send_bytes = 0;
}

void outer_take_back(transaction *t) {
    pg_connection *c = t->session->connection;
    c->tag = TAG_OWN;
    if (c->lingers)
        pg_send(c, "SET LOCAL role TO DEFAULT", PG_NO_VALUES);
}

bool outer_commit(transaction *t) {
    outer *s = t->session;
    pg_connection *c = s->connection;
    if (s->sends.count || pg_timers_any(&s->timers))
        outer_take_back(t);
    pg_timers_send(&s->timers, c);
    c->tag = TAG_COMMIT;
    if (s->sends.count)
        pg_sends_store(c, s->sends.items, s->sends.count);
    pg_error e;
    bool committed = pg_commit(c, &e);
    if (committed)
        turns_note_commit(t->source->turns);
    else
        note_loss(t, &e);
    if (!committed && e.kind == PG_LOST)
        ledger_doubt(t->source->ledger, s->entry);
    release(t);
    if (s->sends.count && (committed || e.kind == PG_LOST))
        pg_sends_committed(t->source->options.server);
    pg_timers_committed(&s->timers, t->source->options.server);
    drop_sends(s);
    if (!committed)
        outer_rollback(t);
    return committed;
}

void outer_rollback(transaction *t) {
    outer *s = outer_of(t);
    const pg_error *pending = s->connection ? pg_failure(s->connection) : NULL;
    if (pending)
        note_loss(t, pending);
    s->undone = true;
    s->undone_by = s->loss;
    s->loss.kind = PG_FINE;
    if (s->undone_by.kind == PG_CONFLICT) {
        turns_note_conflict(t->source->turns, s->turn,
                            s->blocked && t->acted_outside && !t->source->options.own_commits);
        s->conflicts++;
    }
    // No handler runs again until the server has been heard from.
    if (s->undone_by.kind == PG_LOST)
        ledger_doubt(t->source->ledger, 0);
    if (s->connection) {
        pg_rollback(s->connection);
        if (s->starving_statement.len && s->undone_by.kind == PG_CONFLICT)
            turns_note_tables(t->source->turns, s->connection,
                              buffer_bytes(&s->starving_statement));
        release(t);
    }
    buffer_free(&s->starving_statement);
    drop_sends(s);
}
