#include "transaction/sqlite/execute.h"

#include <math.h>
#include <stdio.h>

static bool fail_with(statement *s, const sql_error *cause) {
    statement_fail(s, sql_code_name(cause->code), "%s", cause->text);
    // There was no descriptor for the WAL or a temporary file.
    s->error->shortage = (cause->code & 0xFF) == SQLITE_CANTOPEN;
    return false;
}

static bool bind(statement *s, sqlite3_stmt *prepared, int position, const cell *c, bool copied) {
    int code;
    if (c->type == CELL_INTEGER)
        code = sqlite3_bind_int64(prepared, position, c->integer);
    else if (c->type == CELL_TEXT)
        code = sqlite3_bind_text64(prepared, position, c->text.ptr, c->text.len,
                                   copied ? SQLITE_TRANSIENT : SQLITE_STATIC, SQLITE_UTF8);
    else if (c->type == CELL_NULL)
        code = sqlite3_bind_null(prepared, position);
    else if (isnan(c->real)) // SQLite would store NULL for it
        return statement_fail(s, ERROR_MISMATCH, "SQLite cannot store NaN");
    else
        code = sqlite3_bind_double(prepared, position, c->real);
    return code == SQLITE_OK || statement_fail(s, sql_code_name(code), "%s", sqlite3_errstr(code));
}

static bool blame_parameter(statement *s, sqlite3_stmt *prepared, int position) {
    statement_error cause = *s->error;
    const char *name = sqlite3_bind_parameter_name(prepared, position);
    return name ? statement_fail(s, cause.code, "parameter %s: %s", name, cause.text)
                : statement_fail(s, cause.code, "parameter %d: %s", position, cause.text);
}

static bool bind_all(statement *s, sqlite3_stmt *prepared, bool outlasts_caller) {
    int count = sqlite3_bind_parameter_count(prepared);
    bool named = s->parameter_count == PARAMETERS_BY_NAME;
    if (!named && s->parameter_count != count)
        return statement_fail(s, sql_code_name(SQLITE_RANGE),
                              "the SQL has %d parameter%s, but the call gave %d", count,
                              count == 1 ? "" : "s", s->parameter_count);
    for (int position = 1; position <= count; position++) {
        const char *name = named ? sqlite3_bind_parameter_name(prepared, position) : NULL;
        if (named && (!name || name[0] == '?'))
            return statement_fail(s, ERROR_MISMATCH,
                                  "parameter %d: a table fills :named parameters only; pass values "
                                  "one by one for ?, and json.encode a table to store it",
                                  position);
        cell c;
        if (!s->parameter(s, position, named ? name + 1 : NULL, &c) ||
            !bind(s, prepared, position, &c, named || outlasts_caller))
            return blame_parameter(s, prepared, position);
    }
    return true;
}

static bool give_columns(statement *s, sqlite3_stmt *prepared, int count) {
    const char *names[count];
    for (int column = 0; column < count; column++)
        if (!(names[column] = sqlite3_column_name(prepared, column)))
            return statement_fail(s, sql_code_name(SQLITE_NOMEM), "no memory for a column's name");
    return s->columns(s, names, count);
}

static bool read_cell(statement *s, sqlite3_value *from, cell *c) {
    switch (sqlite3_value_type(from)) {
    case SQLITE_INTEGER:
        *c = (cell){CELL_INTEGER, .integer = sqlite3_value_int64(from)};
        return true;
    case SQLITE_FLOAT:
        *c = (cell){CELL_REAL, .real = sqlite3_value_double(from)};
        return true;
    case SQLITE_NULL:
        c->type = CELL_NULL;
        return true;
    default: {
        const char *content = sqlite3_value_blob(from);
        size_t length = (size_t)sqlite3_value_bytes(from);
        *c = (cell){CELL_TEXT, .text = {content ? content : "", length}};
        // NULL also stands for an empty value.
        return content || !length ||
               statement_fail(s, sql_code_name(SQLITE_NOMEM),
                              "SQLite has no memory for a value of %zu bytes", length);
    }
    }
}

static bool give_row(statement *s, sqlite3_stmt *prepared, int count) {
    cell cells[count];
    for (int column = 0; column < count; column++)
        if (!read_cell(s, sqlite3_column_value(prepared, column), &cells[column]))
            return false;
    s->row(s, cells, count);
    return true;
}

static bool step_through(sql *connection, statement *s, sqlite3_stmt *prepared) {
    sql_error cause;
    int step = sql_step(connection, &cause);
    if (step == SQLITE_ROW && s->shape != SHAPE_CHANGES) {
        int count = s->shape == SHAPE_VALUE ? 1 : sqlite3_column_count(prepared);
        if (s->shape != SHAPE_VALUE && !give_columns(s, prepared, count))
            return false;
        do {
            if (!give_row(s, prepared, count))
                return false;
        } while (s->shape == SHAPE_ROWS && (step = sql_step(connection, &cause)) == SQLITE_ROW);
        // A write goes on to its end, which is where foreign keys are checked.
        if (step == SQLITE_ROW && sqlite3_stmt_readonly(prepared))
            return true;
    }
    while (step == SQLITE_ROW)
        step = sql_step(connection, &cause);
    return step == SQLITE_DONE || fail_with(s, &cause);
}

static sqlite3_stmt *start(sql *connection, statement *s, bool outlasts_caller) {
    sql_error cause;
    sql_limit_memory(connection, s->memory_limit_bytes);
    sqlite3_set_last_insert_rowid(sql_db(connection), s->last_rowid);
    sqlite3_stmt *prepared = sql_start(connection, s->text, s->stop, &cause);
    if (!prepared)
        fail_with(s, &cause);
    return prepared && bind_all(s, prepared, outlasts_caller) ? prepared : NULL;
}

bool execute_statement(sql *connection, statement *s) {
    sqlite3_stmt *prepared = start(connection, s, false);
    if (!prepared || !step_through(connection, s, prepared))
        return false;
    s->changes = sqlite3_stmt_readonly(prepared) ? 0 : sqlite3_changes64(sql_db(connection));
    s->last_rowid = sqlite3_last_insert_rowid(sql_db(connection));
    return true;
}

sqlite3_stmt *execute_start(sql *connection, statement *s) {
    return start(connection, s, true);
}

bool execute_next_row(sql *connection, statement *s, sqlite3_stmt *prepared, bool first) {
    sql_error cause;
    int step = sql_step(connection, &cause), count = sqlite3_column_count(prepared);
    if (step != SQLITE_ROW)
        return step != SQLITE_DONE && fail_with(s, &cause);
    return (!first || give_columns(s, prepared, count)) && give_row(s, prepared, count);
}
