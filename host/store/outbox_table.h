// The table through which SQL sends messages. outbox/outbox.h empties it.
#pragma once

#include "store/outbox_schema.h"
#include "store/store.h"

typedef struct {
    int64_t id;
    bytes destination, body, headers; // absent for NULL
} outbox_row;

// For one thread at a time.
typedef struct outbox_table outbox_table;

outbox_table *outbox_table_open(store *s, fault *f);
// It takes the writer for a moment.
void outbox_table_close(outbox_table *t);
// The file that any program's commit writes to.
const char *outbox_table_wal_path(const outbox_table *t);
// Whether a committed row follows this id.
bool outbox_table_has_more(outbox_table *t, int64_t after_id, bool *more, fault *f);

// The rest need the writer, in an open transaction.

// Visits rows in order until `visit` returns false. A row is valid during its visit only.
bool outbox_table_each(outbox_table *t, int64_t after_id, int64_t last_id,
                       bool (*visit)(const outbox_row *row, void *user), void *user, fault *f);
bool outbox_table_delete(outbox_table *t, int64_t first_id, int64_t last_id, fault *f);
// Copies a row to the table of oversize rows.
bool outbox_table_set_aside(outbox_table *t, int64_t id, fault *f);
