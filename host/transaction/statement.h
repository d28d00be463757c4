// One of a listener's SQL statements, in terms that hold for any database.
#pragma once

#include "base/buffer.h"

#include <stdatomic.h>
#include <stdint.h>

// The last two are PostgreSQL's alone.
typedef enum { CELL_NULL, CELL_INTEGER, CELL_REAL, CELL_TEXT, CELL_BOOLEAN, CELL_LIST } cell_type;

// A parameter, or a column of a row.
typedef struct {
    cell_type type;
    union {
        int64_t integer; // a boolean too
        double real;
        bytes text; // borrowed. A list's holds its elements
    };
} cell;

static inline bool cell_has_text(const cell *c) {
    return c->type == CELL_TEXT || c->type == CELL_LIST;
}

#define LIST_DEPTH 6

// These build a list's text. What is added between opening and closing is an element's text.
void cell_list_add(buffer *list, const cell *element);
size_t cell_list_open(buffer *list, cell_type type);
void cell_list_close(buffer *list, size_t opened);
// Takes the first element off a list's text, unless that is empty.
bool cell_list_next(bytes *list, cell *element);

typedef enum {
    TABLE_REFUSED,
    TABLE_AS_JSON,
    TABLE_AS_LIST,
    TABLE_AS_JSON_LIST, // a list, whose tables are JSON
} table_form;

typedef enum {
    SHAPE_CHANGES, // no rows are wanted
    SHAPE_NOTHING, // nor the outcome: its failure fails the transaction, now or later
    SHAPE_ROWS,
    SHAPE_ROW,   // only the first
    SHAPE_VALUE, // only the first column of that
} statement_shape;

// The names of errors that callers raise themselves. The database adds its own.
#define ERROR_GENERAL "ERROR"
#define ERROR_MISMATCH "MISMATCH"
#define ERROR_RANGE "RANGE"
#define ERROR_TOO_BIG "TOOBIG"
#define ERROR_FOREIGN_KEY "CONSTRAINT_FOREIGNKEY"

typedef struct {
    const char *code; // as listeners see it
    char text[512];
    char sqlstate[6]; // empty unless PostgreSQL gave one
    bool shortage;    // the host lacked something, and the statement may work later
} statement_error;

#define PARAMETERS_BY_NAME (-1)

// The callbacks run outside the database's own frames, so they may jump out of transaction_run.
// Those that return false have filled in `error`.
typedef struct statement {
    bytes text;
    statement_shape shape;
    int parameter_count;     // or PARAMETERS_BY_NAME
    const atomic_bool *stop; // optional: interrupts it
    bool catchable; // its caller may go on after a failure, so that must undo no more than it
    size_t memory_limit_bytes;
    // Positions start at 1, and `name` is NULL unless they go by name. Text that goes by position
    // must last until the statement ends. An error need not say which parameter it is about.
    bool (*parameter)(struct statement *self, int position, const char *name, cell *out);
    // A database that has booleans, lists and JSON sets these before it asks for a parameter.
    buffer *room; // for its text
    table_form tables;
    // Comes before the first row, except with SHAPE_VALUE.
    bool (*columns)(struct statement *self, const char *const *names, int count);
    void (*row)(struct statement *self, const cell *cells, int count);
    int64_t last_rowid;  // in and out: the caller's latest, so that it never sees another's
    bool without_rowids; // out: the database has none
    int64_t changes;     // out
    statement_error *error;
} statement;

// Returns false.
bool statement_fail(statement *s, const char *code, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
