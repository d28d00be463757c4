#include "transaction/postgres/flow.h"

#include "base/clock.h"
#include "broker/delivery/steps.h"
#include "postgres/listener_sql.h"
#include "postgres/sends.h"
#include "transaction/transaction.h"

#define FORGET_ONCE_SQL "DELETE FROM moonbean.once WHERE listener = $1 AND key = sha256($2)"
// Where nothing records that a message is finished, its source may not have heard so yet.
#define FINISHED_STEPS_KEPT_MS (INT64_C(10) * 60 * 1000)
// A slow loop must not hold back vacuum, or run into the server's statement_timeout.
#define CURSOR_NS (1000 * NS_PER_MS)

typedef ARRAY(const message *) message_list;

static bool is_timer(const delivery *d) {
    return message_has(d->message, FIELD_TIMER_KEY);
}

static bool write_timers(transaction *t, fault *f) {
    for (size_t i = 0; i < t->timers.count; i++) {
        const message *m = t->timers.items[i].message;
        if (m && !pg_sends_check(t->source->options.server, m, f))
            return false;
    }
    return true;
}

// Steps are kept where the message's dead letter would be. A link that has closed cannot say.
static bool has_shared_steps(const transaction *t) {
    return message_has(t->delivery->message, FIELD_SOURCE) &&
           (pg_steps_in_use(t->source->steps) || steps_letter_would_leave(t->broker, t->delivery));
}

void flow_keep(transaction *t) {
    outer *s = t->session;
    // Such a call has ended, and nothing more of it is committed.
    if (t->source->options.own_commits && !t->writing) {
        if (t->delivery && pg_steps_in_use(t->source->steps) && has_shared_steps(t))
            pg_steps_read(t->source->steps, t->delivery->message, FINISHED_STEPS_KEPT_MS, NULL,
                          NULL, &(fault){0});
        return;
    }
    for (const delivery *d = t->delivery; d; d = d->companion)
        if (is_timer(d))
            pg_timers_claim(&s->timers, d->message);
    for (size_t i = 0; i < t->timers.count; i++) {
        const timer_change *change = &t->timers.items[i];
        pg_timers_change(&s->timers, change->key, change->message, change->due_ms);
    }
    s->send_bytes += t->timer_bytes;
}

bool flow_awaits_withdrawal(const transaction *t, const delivery *d) {
    for (; d; d = d->companion)
        if (is_timer(d) &&
            pg_timers_changes(&t->session->timers, message_field(d->message, FIELD_TIMER_KEY)))
            return true;
    return false;
}

bool flow_look(data_source *source, member *members, size_t count, pg_error *e) {
    message_list timers = {0};
    ARRAY(member *) owners = {0};
    for (member *m = members; m < members + count; m++) {
        for (const delivery *d = m->delivery; d && !m->repeats; d = d->companion) {
            if (is_timer(d)) {
                ARRAY_PUSH(timers, d->message);
                ARRAY_PUSH(owners, m);
            }
        }
    }
    if (!timers.count)
        return true;
    bool *withdrawn = memory_alloc(timers.count * sizeof *withdrawn);
    pg_connection *c = outer_connect(source, e);
    bool looked = c && pg_timers_look(c, timers.items, timers.count, withdrawn, e);
    pg_release(c);
    for (size_t i = 0; looked && i < timers.count; i++)
        owners.items[i]->repeats += withdrawn[i];
    free(withdrawn);
    free(timers.items);
    free(owners.items);
    return looked;
}

void flow_finish(transaction *t, const member *members, size_t count) {
    if (!pg_steps_in_use(t->source->steps))
        return;
    message_list lent = {0};
    for (const member *m = members; m < members + count; m++)
        if (message_has(m->delivery->message, FIELD_SOURCE))
            ARRAY_PUSH(lent, m->delivery->message);
    if (lent.count)
        pg_steps_forget(t->session->connection, t->source->listener, lent.items, lent.count);
    free(lent.items);
}

static bool forget_once(transaction *t, bytes identity, bytes key, fault *f) {
    (void)f;
    pg_send(t->session->connection, FORGET_ONCE_SQL, PG_VALUES(PG_BYTES(identity), PG_BYTES(key)));
    return true;
}

static bool read_steps(transaction *t, flow_step_visitor *visit, void *user, fault *f) {
    if (!has_shared_steps(t))
        return flow_read_own_steps(t, visit, user, f);
    return pg_steps_read(t->source->steps, t->delivery->message, PG_STEPS_KEPT_MS, visit, user, f);
}

static bool store_step(transaction *t, bytes name, bytes result, fault *f) {
    if (!has_shared_steps(t))
        return flow_store_own_step(t, name, result, f);
    return pg_steps_store(t->source->steps, t->delivery->message, name, result, f);
}

typedef struct {
    row_cursor cursor;
    pg_listener_rows rows;
    int64_t until_ns;
} server_cursor;

static bool step(row_cursor *self, statement *s) {
    return pg_listener_next_row(&CONTAINER_OF(self, server_cursor, cursor)->rows, s);
}

static bool in_the_way(const row_cursor *self) {
    return clock_monotonic_ns() > CONTAINER_OF(self, server_cursor, cursor)->until_ns;
}

static void close_cursor(row_cursor *self) {
    server_cursor *c = CONTAINER_OF(self, server_cursor, cursor);
    pg_listener_end(c->rows.connection);
    pg_release(c->rows.connection);
    free(c);
}

static row_cursor *open_cursor(transaction *t, statement *s) {
    pg_listener_rows rows = {.connection = t->session->reader};
    if (!pg_listener_begin_rows(&rows, s))
        return NULL;
    t->session->reader = NULL;
    t->in_statement = false;
    server_cursor *c = NEW(server_cursor);
    *c = (server_cursor){{step, in_the_way, close_cursor}, rows, clock_monotonic_ns() + CURSOR_NS};
    return &c->cursor;
}

const flow_store postgres_flow = {write_timers, forget_once, read_steps, store_step, open_cursor};
