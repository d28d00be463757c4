#include "postgres/prepared.h"

#include <stdio.h>

#define MOST_STATEMENTS 256
#define INTEGER_BYTES sizeof "-9223372036854775808"

// A listener's statement is filed under its text, and the host's under its text and the NUL.
prepared *prepared_find(pipeline *p, bytes text, bool listeners) {
    prepared *found;
    HASH_FIND(hh, p->statements, text.ptr, text.len + !listeners, found);
    return found && (found->listeners != NULL) == listeners ? found : NULL;
}

prepared *prepared_add(pipeline *p, bytes text, bytes sql, struct listener_statement *listeners) {
    prepared *statement = memory_zeroed(sizeof *statement + text.len + sql.len + 2);
    memcpy(statement->texts, text.ptr, text.len);
    statement->sql = memcpy(statement->texts + text.len + 1, sql.ptr, sql.len);
    statement->listeners = listeners;
    if (!p->public.pooled)
        snprintf(statement->name, sizeof statement->name, "m%u", ++p->names_used);
    HASH_ADD_KEYPTR(hh, p->statements, statement->texts, text.len + !listeners, statement);
    return statement;
}

static void parse(pipeline *p, prepared *statement) {
    if (!p->conn || (statement->parsed && (*statement->name || p->unnamed == statement)))
        return;
    statement->parsed = true;
    p->unnamed = statement;
    pipeline_owe(p, libpq.PQsendPrepare(p->conn, statement->name, statement->sql, 0, NULL),
                 (owed_answer){OWED_PARSE, .parsed = &statement->parsed});
}

void prepared_describe(pipeline *p, prepared *statement, PGresult **description) {
    *description = NULL;
    parse(p, statement);
    if (p->conn)
        pipeline_owe(p, libpq.PQsendDescribePrepared(p->conn, statement->name),
                     (owed_answer){OWED_RESULT, .result = description});
}

// Writes it so that it ends with a NUL at the end of the room, and returns its start.
static const char *write_integer(char *room, int64_t integer) {
    char *at = room + INTEGER_BYTES;
    uint64_t rest = integer < 0 ? -(uint64_t)integer : (uint64_t)integer;
    *--at = 0;
    do
        *--at = (char)('0' + rest % 10);
    while (rest /= 10);
    if (integer < 0)
        *--at = '-';
    return at;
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
    pipeline_owe(p,
                 libpq.PQsendQueryPrepared(p->conn, statement->name, values.count, contents,
                                           lengths, formats, binary_results),
                 answer);
}

void prepared_free_all(pipeline *p) {
    prepared *statement = p->statements;
    HASH_CLEAR(hh, p->statements);
    for (prepared *next; statement; statement = next) {
        next = statement->hh.next;
        free(statement->listeners);
        free(statement);
    }
    p->unnamed = NULL;
    p->statements_stale = false;
}

void prepared_make_room(pipeline *p, bool or_stale) {
    if (HASH_COUNT(p->statements) < MOST_STATEMENTS && !(or_stale && p->statements_stale))
        return;
    for (size_t i = p->answered; i < p->owed.count; i++)
        if (p->owed.items[i].kind == OWED_PARSE)
            p->owed.items[i].kind = OWED_OUTCOME;
    prepared_free_all(p);
    if (p->conn && !p->public.pooled)
        pipeline_owe(
            p, libpq.PQsendQueryParams(p->conn, "DEALLOCATE ALL", 0, NULL, NULL, NULL, NULL, 0),
            (owed_answer){.kind = OWED_OUTCOME});
}
