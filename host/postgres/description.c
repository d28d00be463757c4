#include "postgres/description.h"

#include "postgres/connection.h"
#include "postgres/fence.h"
#include "postgres/placeholders.h"

// Goes from each type through domains and arrays. The last row for a position is the answer.
#define RESOLVE_TYPES                                                                              \
    "WITH RECURSIVE step(position, type, list, depth) AS ("                                        \
    " SELECT position, type::oid, false, 0"                                                        \
    " FROM pg_catalog.unnest($1::int8[]) WITH ORDINALITY AS given(type, position)"                 \
    " UNION ALL"                                                                                   \
    " SELECT position, CASE typtype WHEN 'd' THEN typbasetype ELSE typelem END,"                   \
    " list OR typtype <> 'd', depth + 1"                                                           \
    " FROM step JOIN pg_catalog.pg_type ON oid = type"                                             \
    " WHERE typtype = 'd' OR (typinput = 'array_in'::regproc AND typdelim = ',' AND NOT list))"    \
    " SELECT position, type::int8, list FROM step ORDER BY depth"

#define VARCHAR 1043
#define UUID 2950

static void free_statement(listener_statement *self) {
    for (int i = 0; i < self->parameter_count; i++)
        free(self->names[i]);
    free(self->names);
    free(self->parameters);
    free(self);
}

prepared *description_find(pipeline *p, bytes text, pg_error *e) {
    prepared *statement = prepared_find(p, text, true);
    bool lingers;
    if (statement || !pg_fence_statement(text, &lingers, e))
        return statement;
    placeholders found = {0};
    if (placeholders_rewrite(text, &found)) {
        listener_statement *self = NEW(listener_statement);
        self->lingers = lingers;
        self->parameter_count = (int)found.names.count;
        self->names = memory_alloc((found.names.count + 1) * sizeof *self->names);
        for (size_t i = 0; i < found.names.count; i++)
            self->names[i] = memory_text(found.names.items[i]);
        if (!pg_failure(&p->public))
            prepared_make_room(p, false);
        statement = prepared_add(p, text, buffer_bytes(&found.sql));
        statement->listeners = self;
        statement->free_listeners = free_statement;
    } else {
        pg_error_set(e, PG_OWN, "parameters are numbered from 1 to %d", PG_MOST_PARAMETERS);
    }
    placeholders_free(&found);
    return statement;
}

// These are the commonest that need no looking up.
static bool is_plain(uint32_t type) {
    static const uint32_t plain[] = {PG_BOOL,      PG_BYTEA,  PG_INT8,        PG_INT4,
                                     PG_TEXT_TYPE, PG_FLOAT8, PG_NUMERIC,     PG_JSONB,
                                     VARCHAR,      UUID,      PG_TIMESTAMPTZ, PG_DATE};
    for (size_t i = 0; i < COUNT_OF(plain); i++)
        if (plain[i] == type)
            return true;
    return false;
}

static bool resolve(pg_connection *c, pg_column_type *types, int count, pg_error *e) {
    buffer oids = {0};
    bool plain = true;
    pg_array_start(&oids, PG_INT8);
    for (int i = 0; i < count; i++) {
        types[i].base = types[i].oid;
        plain = plain && is_plain(types[i].oid);
        pg_array_add_integer(&oids, types[i].oid);
    }
    pg_rows *rows =
        plain ? NULL : pg_query(c, RESOLVE_TYPES, PG_VALUES(PG_BYTES(buffer_bytes(&oids))), e);
    buffer_free(&oids);
    for (int row = 0; rows && row < pg_row_count(rows); row++) {
        pg_column_type *type = &types[pg_integer(rows, row, 0) - 1];
        type->base = (uint32_t)pg_integer(rows, row, 1);
        type->array = pg_integer(rows, row, 2);
    }
    pg_rows_free(rows);
    return plain || rows;
}

bool description_fetch(pipeline *p, prepared *statement, pg_error *e) {
    listener_statement *self = statement->listeners;
    if (self->described)
        return true;
    PGresult *answer;
    prepared_describe(p, statement, &answer);
    if (pg_await(&p->public, e)) {
        self->column_count = libpq.PQnfields(answer);
        int count = self->parameter_count + self->column_count;
        free(self->parameters);
        self->parameters = memory_zeroed((size_t)(count + 1) * sizeof *self->parameters);
        self->columns = self->parameters + self->parameter_count;
        for (int i = 0; i < self->parameter_count; i++)
            self->parameters[i].oid = libpq.PQparamtype(answer, i);
        for (int i = 0; i < self->column_count; i++)
            self->columns[i].oid = libpq.PQftype(answer, i);
        self->described = resolve(&p->public, self->parameters, count, e);
        if (self->described)
            prepared_fix_types(p, statement, answer);
    }
    pg_rows_free(answer);
    return self->described;
}
