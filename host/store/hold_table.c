#include "store/hold_table.h"

#include "base/memory.h"

#include <inttypes.h>
#include <stdio.h>

#define NUMBER "%016" PRIx64
#define KEY_SIZE 64
// Where the parts of a key start.
enum { OWNER_AT = 6, KIND_AT = OWNER_AT + 17, UNTIL_AT = KIND_AT + 2, SERIAL_AT = UNTIL_AT + 17 };

enum { EACH, ADD, ERASE };

static const char *const statements[] = {
    [EACH] = "SELECT key, value FROM main.moonbean_values WHERE key > 'holds/' AND key < 'holds0'",
    [ADD] = "REPLACE INTO main.moonbean_values VALUES (?, ?)",
    [ERASE] = "DELETE FROM main.moonbean_values WHERE key > ? AND key < ?",
};

struct hold_table {
    query_set *queries;
    uint64_t serial;
    void (*visit)(const hold_row *, void *user);
    void *user;
};

hold_table *hold_table_open(sqlite3 *db) {
    hold_table *t = NEW(hold_table);
    t->queries = query_open(db, statements, COUNT_OF(statements));
    arc4random_buf(&t->serial, sizeof t->serial);
    return t;
}

void hold_table_close(hold_table *t) {
    query_close(t->queries);
    free(t);
}

static bool read_row(sqlite3_stmt *row, void *user) {
    const hold_table *t = user;
    const char *key = (const char *)sqlite3_column_text(row, 0);
    if (key && strlen(key) > SERIAL_AT)
        t->visit(&(hold_row){(int64_t)strtoull(key + OWNER_AT, NULL, 16), key[KIND_AT],
                             (int64_t)strtoull(key + UNTIL_AT, NULL, 16), query_bytes(row, 1)},
                 t->user);
    return true;
}

bool hold_table_each(hold_table *t, void (*visit)(const hold_row *, void *user), void *user,
                     fault *f) {
    t->visit = visit;
    t->user = user;
    return query_each(t->queries, EACH, NULL, read_row, t, f);
}

static bytes key_of(const hold_row *row, uint64_t serial, char key[KEY_SIZE]) {
    snprintf(key, KEY_SIZE, "holds/" NUMBER "/%c/" NUMBER "/" NUMBER, (uint64_t)row->owner,
             row->kind, (uint64_t)row->until_ms, serial);
    return bytes_of(key);
}

bool hold_table_add(hold_table *t, const hold_row *row, fault *f) {
    char key[KEY_SIZE];
    return query_run(t->queries, ADD,
                     Q_ARGS(Q_TEXT(key_of(row, t->serial++, key)), Q_BLOB(row->content)), f);
}

bool hold_table_erase_before(hold_table *t, const hold_row *row, fault *f) {
    char key[KEY_SIZE];
    bytes first = {key, UNTIL_AT}, end = key_of(row, 0, key);
    return query_run(t->queries, ERASE, Q_ARGS(Q_TEXT(first), Q_TEXT(end)), f);
}
