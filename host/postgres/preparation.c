#include "postgres/preparation.h"

#include "base/clock.h"
#include "base/memory.h"
#include "postgres/errand.h"
#include "postgres/fence.h"
#include "postgres/schema.h"

#include <inttypes.h>

// Everybody else waits behind a migration that waits for a table, so it soon gives way.
#define LONGEST_LOCK_WAIT_MS 2000
#define RIVAL_PAUSE_MS 50

#define TRY_LOCK "SELECT pg_try_advisory_xact_lock(hashtextextended('moonbean.migrations', 0))"
#define SET_LIMITS                                                                                 \
    "SELECT set_config('statement_timeout', $1, true), set_config('lock_timeout', $2, true),"      \
    " set_config('idle_in_transaction_session_timeout', '30s', true)"
#define IS_UNCHANGED "SELECT text = $2 FROM moonbean.migrations WHERE name = $1"
#define RECORD "INSERT INTO moonbean.migrations (name, text) VALUES ($1, $2)"

typedef struct {
    bytes name, text; // with a NUL after each
    pg_rows *record;
    bool pending;
} step;

struct pg_preparation {
    pg_errand errand;
    pg_server *server;
    int64_t timeout_ms;
    ARRAY(step) steps;
    atomic_bool stop;
    fault outcome;
};

static bool blame(pg_preparation *p, const step *s, const char *more, const pg_error *e) {
    fault cause;
    pg_error_fault(e, &cause);
    if (e->kind == PG_OWN && strcmp(e->code, "BUSY") == 0)
        cause.code = FAULT_CONFLICT;
    if (e->kind == PG_OWN && strcmp(e->code, "INTERRUPT") == 0)
        fault_set(&cause, FAULT_INVALID,
                  "it ran for more than %" PRId64 " ms: raise the listener's timeout if it needs "
                  "longer",
                  p->timeout_ms);
    if (e->kind == PG_LOST)
        return pg_error_fault(e, &p->outcome);
    return fault_set(&p->outcome, cause.code, "migration %.*s%s: %s", BYTES_QUOTE(s->name), more,
                     cause.text);
}

// Finds the last that is pending, if any is.
static bool review(pg_preparation *p, pg_connection *c, const step **last) {
    step *end = p->steps.items + p->steps.count;
    for (step *s = p->steps.items; s < end; s++)
        pg_ask(c, IS_UNCHANGED, PG_VALUES(PG_BYTES(s->name), PG_BYTES(s->text)), &s->record);
    pg_error e;
    bool answered = pg_await(c, &e), sound = true;
    *last = NULL;
    for (step *s = p->steps.items; s < end; s++) {
        s->pending = s->record && !pg_row_count(s->record);
        if (s->pending)
            *last = s;
        else if (sound && !answered && !s->record)
            sound = blame(p, s, "", &e);
        else if (sound && !pg_integer(s->record, 0, 0))
            sound = fault_set(&p->outcome, FAULT_INVALID,
                              "migration %.*s has changed since it was applied: restore its text "
                              "and add a new migration (all listeners share one set of names)",
                              BYTES_QUOTE(s->name));
        pg_rows_free(s->record);
    }
    return sound && (answered || pg_error_fault(&e, &p->outcome));
}

// It polls, so that a rival's long migration is not taken for a silent server.
static bool begin_alone(pg_preparation *p, pg_connection *c) {
    pg_error e;
    for (pg_rows *answer;; clock_sleep_ns(RIVAL_PAUSE_MS * NS_PER_MS)) {
        pg_begin(c, PG_READ_COMMITTED);
        if (!(answer = pg_query(c, TRY_LOCK, PG_NO_VALUES, &e)))
            return pg_error_fault(&e, &p->outcome);
        bool locked = pg_integer(answer, 0, 0);
        pg_rows_free(answer);
        if (locked)
            break;
        pg_rollback(c);
    }
    int64_t limit_ms = p->timeout_ms < INT32_MAX ? p->timeout_ms : INT32_MAX;
    int64_t lock_ms = limit_ms / 2 < LONGEST_LOCK_WAIT_MS ? limit_ms / 2 : LONGEST_LOCK_WAIT_MS;
    pg_send(c, SET_LIMITS, PG_VALUES(PG_INTEGER(limit_ms), PG_INTEGER(lock_ms)));
    return true;
}

static bool migrate(pg_preparation *p, pg_connection *c) {
    const step *last;
    if (!review(p, c, &last) || !last || !begin_alone(p, c) || !review(p, c, &last) || !last)
        return !p->outcome.code;
    pg_error e;
    // The server may keep its answers back until a whole script has run.
    c->patience_ms = PG_PATIENCE_MS + 2 * p->timeout_ms;
    for (const step *s = p->steps.items; s <= last; s++)
        if (s->pending &&
            !(pg_execute(c, RECORD, PG_VALUES(PG_BYTES(s->name), PG_BYTES(s->text)), &e) &&
              pg_fence_migration(s->text, &e) && pg_script(c, s->text.ptr, &e)))
            return blame(p, s, "", &e);
    pg_send(c, "DISCARD TEMP", PG_NO_VALUES);
    return pg_commit(c, &e) ||
           blame(p, last, last > p->steps.items ? ", or one before it" : "", &e);
}

static void run(pg_errand *errand) {
    pg_preparation *p = CONTAINER_OF(errand, pg_preparation, errand);
    pg_error e;
    pg_connection *c = pg_take(p->server, PG_FOR_READING, &p->stop, &e);
    if (!c || !pg_schema_ensure(c, &e) || !pg_execute(c, "SELECT", PG_NO_VALUES, &e)) {
        fault_set(&p->outcome, FAULT_UNAVAILABLE, "%s", e.text);
    } else if (migrate(p, c) && p->steps.count) {
        // Whoever applied them, statements that were prepared before may be out of date.
        pg_server_forget_statements(p->server);
    }
    if (c)
        pg_rollback(c);
    pg_release(c);
}

static void destroy(pg_errand *errand) {
    pg_preparation *p = CONTAINER_OF(errand, pg_preparation, errand);
    for (size_t i = 0; i < p->steps.count; i++) {
        free((char *)p->steps.items[i].name.ptr);
        free((char *)p->steps.items[i].text.ptr);
    }
    free(p->steps.items);
    free(p);
}

pg_preparation *pg_preparation_new(pg_server *s, int64_t timeout_ms) {
    pg_preparation *p = NEW(pg_preparation);
    *p = (pg_preparation){{.run = run, .destroy = destroy}, s, .timeout_ms = timeout_ms};
    return p;
}

void pg_preparation_add(pg_preparation *p, bytes name, bytes text) {
    ARRAY_PUSH(p->steps,
               (step){{memory_text(name), name.len}, .text = {memory_text(text), text.len}});
}

bool pg_preparation_start(pg_preparation *p, fault *f) {
    return pg_errand_start(&p->errand, f);
}

const fault *pg_preparation_outcome(pg_preparation *p, bool waits) {
    return pg_errand_done(&p->errand, waits) ? &p->outcome : NULL;
}

void pg_preparation_drop(pg_preparation *p) {
    p->stop = true;
    pg_errand_drop(&p->errand);
}
