// One of a listener's SQL statements, in terms that hold for any database.
#pragma once

#include "base/bytes.h"

#include <stdatomic.h>
#include <stdint.h>

// A parameter, or a column of a row.
typedef struct {
    enum { CELL_NULL, CELL_INTEGER, CELL_REAL, CELL_TEXT } type;
    union {
        int64_t integer;
        double real;
        bytes text; // borrowed
    };
} cell;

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
    // Comes before the first row, except with SHAPE_VALUE.
    bool (*columns)(struct statement *self, const char *const *names, int count);
    void (*row)(struct statement *self, const cell *cells, int count);
    int64_t last_rowid; // in and out: the caller's latest, so that it never sees another's
    int64_t changes;    // out
    statement_error *error;
} statement;

// Returns false.
bool statement_fail(statement *s, const char *code, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
