#include "postgres/prepared.h"

#include <inttypes.h>
#include <stdio.h>

#define MOST_STATEMENTS 256
#define INTEGER_BYTES sizeof "-9223372036854775808"

// A listener's statement is filed under its text, and the host's under its text and the NUL.
prepared *prepared_find(pipeline *p, bytes text, bool listeners) {
    prepared *found;
    HASH_FIND(hh, p->statements, text.ptr, text.len + !listeners, found);
    return found && (found->listeners != NULL) == listeners ? found : NULL;
}

static prepared *add(pipeline *p, bytes text, bytes sql, bool listeners) {
    prepared *statement = memory_zeroed(sizeof *statement + text.len + sql.len + 2);
    memcpy(statement->texts, text.ptr, text.len);
    statement->sql = memcpy(statement->texts + text.len + 1, sql.ptr, sql.len);
    if (!p->public.pooled)
        snprintf(statement->name, sizeof statement->name, "m%u", ++p->names_used);
    HASH_ADD_KEYPTR(hh, p->statements, statement->texts, text.len + !listeners, statement);
    return statement;
}

prepared *prepared_add(pipeline *p, bytes text, bytes sql) {
    return add(p, text, sql, true);
}

void prepared_fix_types(pipeline *p, prepared *statement, const PGresult *description) {
    statement->type_count = libpq.PQnparams(description);
    statement->types = memory_alloc((size_t)(statement->type_count + 1) * sizeof(Oid));
    for (int i = 0; i < statement->type_count; i++)
        statement->types[i] = libpq.PQparamtype(description, i);
    statement->fixed_in = p->transactions;
}

static void owe(pipeline *p, const prepared *statement, int queued, owed_answer answer) {
    answer.dated = statement->types && statement->fixed_in != p->transactions;
    pipeline_owe(p, queued, answer);
}

static void parse(pipeline *p, prepared *statement) {
    if (!p->conn || (statement->parsed && (*statement->name || p->unnamed == statement)))
        return;
    statement->parsed = true;
    p->unnamed = statement;
    owe(p, statement,
        libpq.PQsendPrepare(p->conn, statement->name, statement->sql, statement->type_count,
                            statement->types),
        (owed_answer){OWED_FLAG, .succeeds = &statement->parsed});
}

void prepared_describe(pipeline *p, prepared *statement, PGresult **description) {
    *description = NULL;
    parse(p, statement);
    if (p->conn)
        pipeline_owe(p, libpq.PQsendDescribePrepared(p->conn, statement->name),
                     (owed_answer){OWED_RESULT, .result = description});
}

static const char *write_integer(char *room, int64_t integer) {
    snprintf(room, INTEGER_BYTES, "%" PRId64, integer);
    return room;
}

void prepared_run(pipeline *p, prepared *statement, pg_values values, bool binary_results,
                  owed_answer answer) {
    parse(p, statement);
    if (!p->conn)
        return;
    size_t count = (size_t)values.count;
    p->scratch.len = 0;
    const char **contents = (const char **)buffer_extend(
        &p->scratch, count * (sizeof *contents + 2 * sizeof(int) + INTEGER_BYTES));
    int *lengths = (int *)(contents + count), *formats = lengths + count;
    char *digits = (char *)(formats + count);
    for (size_t i = 0; i < count; i++) {
        const pg_value *value = &values.items[i];
        bool integer = value->form == PG_AS_INTEGER;
        contents[i] = integer ? write_integer(digits + i * INTEGER_BYTES, value->integer)
                      : value->form == PG_AS_NULL ? NULL
                                                  : value->content.ptr;
        lengths[i] = integer || !contents[i] ? 0 : (int)value->content.len;
        formats[i] = value->form == PG_AS_BINARY;
        p->unsent_bytes += (size_t)lengths[i];
    }
    owe(p, statement,
        libpq.PQsendQueryPrepared(p->conn, statement->name, values.count, contents, lengths,
                                  formats, binary_results),
        answer);
}

void prepared_queue(pipeline *p, const char *sql, pg_values values, owed_answer answer) {
    bytes text = bytes_of(sql);
    prepared *statement = prepared_find(p, text, false);
    prepared_run(p, statement ? statement : add(p, text, text, false), values, true, answer);
}

void prepared_free_all(pipeline *p) {
    prepared *statement = p->statements;
    HASH_CLEAR(hh, p->statements);
    for (prepared *next; statement; statement = next) {
        next = statement->hh.next;
        if (statement->listeners)
            statement->free_listeners(statement->listeners);
        free(statement->types);
        free(statement);
    }
    p->unnamed = NULL;
    p->statements_stale = false;
}

void prepared_make_room(pipeline *p, bool or_stale) {
    if (HASH_COUNT(p->statements) < MOST_STATEMENTS && !(or_stale && p->statements_stale))
        return;
    for (size_t i = p->answered; i < p->owed.count; i++)
        if (p->owed.items[i].kind == OWED_FLAG)
            p->owed.items[i].kind = OWED_OUTCOME;
    prepared_free_all(p);
    if (p->conn && !p->public.pooled)
        pipeline_owe(
            p, libpq.PQsendQueryParams(p->conn, "DEALLOCATE ALL", 0, NULL, NULL, NULL, NULL, 0),
            (owed_answer){.kind = OWED_OUTCOME});
}
