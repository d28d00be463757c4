// The host's own statements: each module keeps a table of them, prepared on first use.
#pragma once

#include "base/bytes.h"
#include "base/fault.h"

#include <sqlite3.h>
#include <stdint.h>

typedef struct query_set query_set;

typedef struct {
    int type; // SQLITE_NULL, SQLITE_INTEGER, SQLITE_TEXT or SQLITE_BLOB
    int64_t integer;
    bytes text; // borrowed until the statement is reset; an absent string binds as NULL
} query_argument;

#define Q_NULL ((query_argument){.type = SQLITE_NULL})
#define Q_INT(number) ((query_argument){.type = SQLITE_INTEGER, .integer = (int64_t)(number)})
#define Q_TEXT(string) ((query_argument){.type = SQLITE_TEXT, .text = (string)})
#define Q_BLOB(string) ((query_argument){.type = SQLITE_BLOB, .text = (string)})
// The values of a statement's parameters. Pass NULL for a statement that has none.
#define Q_ARGS(...) ((const query_argument[]){__VA_ARGS__})

// A macro's value, as part of a statement.
#define QUOTE(text) #text
#define TEXT_OF(macro) QUOTE(macro)

query_set *query_open(sqlite3 *db, const char *const *texts, size_t count);
// Statements wait for the disk, so they run under no lock from the broker's on, which builds that
// check locks assert. This exempts a set whose pages are in memory, or at worst in an unsynced
// file.
void query_allow_under_locks(query_set *set);
void query_close(query_set *set);
// Runs a statement to its end.
bool query_run(query_set *set, int index, const query_argument *arguments, fault *f);
// Calls `row` for each row until it returns false. Columns are valid during the call only.
bool query_each(query_set *set, int index, const query_argument *arguments,
                bool (*row)(sqlite3_stmt *, void *user), void *user, fault *f);
// The first column of the first row. `*out` is left alone when there is none, or it is NULL.
bool query_integer(query_set *set, int index, const query_argument *arguments, int64_t *out,
                   fault *f);
bytes query_bytes(sqlite3_stmt *row, int column);
// Runs statements that are used once.
bool query_script(sqlite3 *db, const char *text, fault *f);
// Turns the connection's last error into a fault, and returns false.
bool query_fault(sqlite3 *db, fault *f);
