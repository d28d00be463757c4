// What holds listeners back, kept for the next start. The rows are in moonbean_values, under
// holds/OWNER/KIND/UNTIL/SERIAL. It is for the writer's holder, and writes need an open
// transaction.
#pragma once

#include "store/query.h"

typedef struct hold_table hold_table;

typedef struct {
    int64_t owner;
    char kind;        // a letter
    int64_t until_ms; // on the steady clock
    bytes content;
} hold_row;

hold_table *hold_table_open(sqlite3 *db);
void hold_table_close(hold_table *t);
bool hold_table_each(hold_table *t, void (*visit)(const hold_row *, void *user), void *user,
                     fault *f);
bool hold_table_add(hold_table *t, const hold_row *row, fault *f);
// Deletes the rows of this one's owner and kind that end before it does.
bool hold_table_erase_before(hold_table *t, const hold_row *row, fault *f);
