#include "postgres/listener_sql.h"

#include "postgres/description.h"

#include <assert.h>

// The server closes a connection that sends a message of 1 GiB.
#define MOST_PARAMETER_BYTES (1000 << 20)
// Beyond memoryLimit, for what the socket holds of the rows that follow.
#define ROW_SLACK_BYTES (16 << 20)
// A connection does not keep more than this for the next statement.
#define KEPT_ROOM_BYTES (256 << 10)

#define IS_PRIMARY_KEY                                                                             \
    "SELECT FROM pg_catalog.pg_constraint AS c JOIN pg_catalog.pg_namespace AS n"                  \
    " ON n.oid = connamespace WHERE nspname = $1 AND conname = $2 AND contype = 'p'"

// A failure that has been noted in `s` alone.
static bool own_failure(const statement *s, pg_error *e) {
    pg_error_set(e, PG_OWN, "%s", s->error->text);
    e->code = s->error->code;
    return false;
}

static bool bind_one(pipeline *p, statement *s, const listener_statement *known, int i,
                     bool named) {
    const char *name = known->names[i];
    s->tables = pg_table_form(known->parameters[i]);
    // A lone table is the value itself, where one is wanted.
    if (named && !name && (known->parameter_count > 1 || s->tables == TABLE_REFUSED))
        return statement_fail(
            s, ERROR_MISMATCH,
            "parameter %d: a table fills :named parameters only, or a lone json or "
            "array; pass values one by one for ?",
            i + 1);
    cell given;
    pg_value value;
    p->table_room.len = 0;
    if (s->parameter(s, i + 1, named ? name : NULL, &given) &&
        pg_convert_parameter(s, known->parameters[i], &given, &p->value_room, &value)) {
        ARRAY_PUSH(p->values, value);
        return true;
    }
    statement_error cause = *s->error;
    p->statements_stale = true;
    return name ? statement_fail(s, cause.code, "parameter :%s: %s", name, cause.text)
                : statement_fail(s, cause.code, "parameter %d: %s", i + 1, cause.text);
}

static bool bind_all(pipeline *p, statement *s, const listener_statement *known) {
    int count = known->parameter_count;
    bool named = s->parameter_count == PARAMETERS_BY_NAME;
    if (!named && s->parameter_count != count)
        return statement_fail(s, ERROR_RANGE, "the SQL has %d parameter%s, but the call gave %d",
                              count, count == 1 ? "" : "s", s->parameter_count);
    s->room = &p->table_room;
    p->values.count = p->value_room.len = 0;
    for (int i = 0; i < count; i++) {
        if (!bind_one(p, s, known, i, named))
            return false;
        if (p->value_room.len > MOST_PARAMETER_BYTES)
            return statement_fail(s, ERROR_TOO_BIG, "the parameters are too large for PostgreSQL");
    }
    // Only now has the room stopped moving.
    const char *at = p->value_room.ptr;
    for (int i = 0; i < count; i++) {
        p->values.items[i].content.ptr = at;
        at += p->values.items[i].content.len + 1;
    }
    return true;
}

// Behind a pooler it is parsed afresh, so the server does not notice this.
static bool columns_changed(const listener_statement *known, const PGresult *row) {
    bool changed = libpq.PQnfields(row) != known->column_count;
    for (int i = 0; !changed && i < known->column_count; i++)
        changed = libpq.PQftype(row, i) != known->columns[i].oid;
    return changed;
}

static bool give_columns(statement *s, const PGresult *row, int count) {
    const char *names[count];
    for (int i = 0; i < count; i++)
        names[i] = libpq.PQfname(row, i);
    return s->columns(s, names, count);
}

static bool give_row(pipeline *p, statement *s, const pg_column_type *types, PGresult *row,
                     int count) {
    cell cells[count];
    while (p->column_rooms.count < (size_t)count)
        ARRAY_PUSH(p->column_rooms, (buffer){0});
    size_t size = 0;
    for (int i = 0; i < count; i++) {
        bytes value = pg_bytes(row, 0, i);
        // libpq reads on for as long as the server keeps ahead of it, and so can pass the limit.
        if (p->most_row_bytes && (size += value.len) > p->most_row_bytes)
            return statement_fail(s, ERROR_TOO_BIG, ROW_TOO_LARGE);
        cells[i].type = CELL_NULL;
        if (value.ptr && !pg_convert_column(s, types[i], (char *)value.ptr, value.len,
                                            &p->column_rooms.items[i], &cells[i]))
            return false;
    }
    s->row(s, cells, count);
    return true;
}

// These two return false for a failure of their own. The server's is left for pg_await.
static bool take_row(pipeline *p, statement *s, const listener_statement *known, PGresult *row,
                     bool first, pg_error *e) {
    int count = s->shape == SHAPE_VALUE ? 1 : known->column_count;
    assert(count > 0);
    if (first && columns_changed(known, row)) {
        p->statements_stale = true;
        return pg_error_set(e, PG_CONFLICT, "the statement's columns have changed");
    }
    return ((!first || s->shape == SHAPE_VALUE || give_columns(s, row, count)) &&
            give_row(p, s, known->columns, row, count)) ||
           own_failure(s, e);
}

static bool take_rows(pipeline *p, statement *s, const listener_statement *known, pg_error *e) {
    bool wanted = s->shape != SHAPE_CHANGES && known->column_count, first = true;
    for (PGresult *row; (row = pipeline_next(p)); first = false) {
        if (!pg_row_count(row))
            s->changes = pg_changes(row);
        else if (wanted && !take_row(p, s, known, row, first, e))
            return false;
        wanted &= s->shape == SHAPE_ROWS;
    }
    return true;
}

// `ending` follows the statement without a wait in between, unless it is NULL.
static bool send_statement(pipeline *p, statement *s, prepared *found, const char *ending,
                           pg_error *e) {
    pg_connection *c = &p->public;
    const listener_statement *known = found->listeners;
    if (!description_fetch(p, found, e))
        return false;
    if (!bind_all(p, s, known))
        return own_failure(s, e);
    c->lingers |= known->lingers;
    bool waits = s->shape != SHAPE_NOTHING;
    prepared_run(p, found, (pg_values){p->values.items, known->parameter_count}, false,
                 (owed_answer){.kind = waits ? OWED_ROWS : OWED_OUTCOME});
    if (!waits) {
        pipeline_pace(p);
        return !pg_failure(c) || pg_await(c, e);
    }
    if (ending)
        prepared_queue(p, ending, PG_NO_VALUES, (owed_answer){.kind = OWED_OUTCOME});
    // A bytea comes as two digits for each byte.
    p->most_row_bytes = s->memory_limit_bytes ? 2 * s->memory_limit_bytes + ROW_SLACK_BYTES : 0;
    return true;
}

static bool run(pipeline *p, statement *s, prepared *found, const char *ending, pg_error *e) {
    if (!send_statement(p, s, found, ending, e))
        return false;
    if (s->shape == SHAPE_NOTHING)
        return true;
    bool taken = take_rows(p, s, found->listeners, e);
    p->saved &= taken || !ending; // it has been released
    return pg_await(&p->public, e) && taken;
}

// The transaction goes on from before the statement.
static void undo(pipeline *p, pg_error *e) {
    pg_connection *c = &p->public;
    pg_rows *key = NULL;
    pg_error trouble;
    // Whether the savepoint was taken is known only once all that came before is answered.
    if (!pg_await(c, &trouble)) {
        *e = trouble;
        return;
    }
    if (!p->saved)
        return;
    pg_send(c, "ROLLBACK TO listener", PG_NO_VALUES);
    pg_send(c, "RELEASE listener", PG_NO_VALUES);
    if (strcmp(e->code, "CONSTRAINT_UNIQUE") == 0)
        pg_ask(c, IS_PRIMARY_KEY, PG_VALUES(PG_TEXT(e->schema), PG_TEXT(e->constraint)), &key);
    if (!pg_await(c, &trouble))
        *e = trouble;
    else if (key && pg_row_count(key))
        e->code = "CONSTRAINT_PRIMARYKEY";
    pg_rows_free(key);
}

statement_error pg_listener_error(const pg_error *e) {
    statement_error error = {e->code, .shortage = e->kind != PG_OWN && e->kind != PG_STOPPED};
    memcpy(error.text, e->text, sizeof error.text);
    memcpy(error.sqlstate, e->sqlstate, sizeof error.sqlstate);
    return error;
}

static void trim(buffer *room) {
    if (room->capacity > KEPT_ROOM_BYTES)
        buffer_free(room);
}

static bool finish(pipeline *p, statement *s, bool ran, const pg_error *e) {
    p->in_statement = false;
    p->most_row_bytes = 0;
    trim(&p->value_room);
    trim(&p->table_room);
    for (size_t i = 0; s->shape != SHAPE_NOTHING && i < p->column_rooms.count; i++)
        trim(&p->column_rooms.items[i]);
    s->without_rowids = true;
    if (ran)
        return true;
    *s->error = pg_listener_error(e);
    return false;
}

static prepared *start(pipeline *p, const statement *s, pg_error *e) {
    p->in_statement = true;
    p->saved = false;
    return description_find(p, s->text, e);
}

bool pg_listener_run(pg_connection *c, statement *s, pg_error *e) {
    pipeline *p = pipeline_of(c);
    prepared *found = start(p, s, e);
    const atomic_bool *holders_stop = c->stop;
    c->stop = s->stop;
    bool guarded = found && s->catchable && s->shape != SHAPE_NOTHING;
    if (guarded) {
        c->savepoints++;
        p->saved = true;
        prepared_queue(p, "SAVEPOINT listener", PG_NO_VALUES,
                       (owed_answer){OWED_FLAG, .succeeds = &p->saved});
    }
    bool ran = found && run(p, s, found, guarded ? "RELEASE listener" : NULL, e);
    // One that did not come from the server has no tag yet.
    if (!ran && !e->tag && !*e->sqlstate)
        e->tag = c->tag;
    if (!ran && guarded)
        undo(p, e);
    c->stop = holders_stop;
    return finish(p, s, ran, e);
}

static prepared *start_read(pg_connection *c, const statement *s, pg_error *e) {
    c->stop = s->stop;
    c->patience_ms = s->stop ? PG_ENDLESS_PATIENCE : PG_PATIENCE_MS;
    pg_begin(c, PG_READ_ONLY);
    return start(pipeline_of(c), s, e);
}

static bool finish_read(pg_connection *c, statement *s, bool ran, const pg_error *e) {
    if (!ran)
        pg_rollback(c);
    return finish(pipeline_of(c), s, ran, e);
}

bool pg_listener_peek(pg_connection *c, statement *s, pg_error *e) {
    prepared *found = start_read(c, s, e);
    return finish_read(c, s, found && run(pipeline_of(c), s, found, "ROLLBACK", e), e);
}

bool pg_listener_begin_rows(pg_listener_rows *rows, statement *s) {
    pg_connection *c = rows->connection;
    pg_error e;
    prepared *found = start_read(c, s, &e);
    if (!found || !send_statement(pipeline_of(c), s, found, "ROLLBACK", &e))
        return finish_read(c, s, false, &e);
    rows->statement = found;
    return true;
}

bool pg_listener_next_row(pg_listener_rows *rows, statement *s) {
    pipeline *p = pipeline_of(rows->connection);
    const listener_statement *known = rows->statement->listeners;
    pg_error e;
    PGresult *row = pipeline_next(p);
    bool ended = !row || !pg_row_count(row) || !known->column_count;
    if (!ended && take_row(p, s, known, row, !rows->given++, &e))
        return true;
    finish_read(rows->connection, s, ended && pg_await(rows->connection, &e), &e);
    return false;
}

void pg_listener_end(pg_connection *c) {
    pipeline *p = pipeline_of(c);
    if (!p->in_statement)
        return;
    p->in_statement = false;
    pg_error e;
    pg_error_set(&e, PG_OWN, "an error cut a statement short");
    pipeline_abandon(p, &e);
}
