// A message as a row of moonbean.messages, and back.
#pragma once

#include "message/draft.h"
#include "postgres/connection.h"

// Sends for the connection NAME wait in PENDING_PREFIX NAME, and those for a host's own store in
// PENDING_LOCAL_PREFIX and that host's id.
#define PENDING_PREFIX "/pending/"
#define PENDING_LOCAL_PREFIX PENDING_PREFIX "~"
// A relay goes by the names of its two connections, with this between them.
#define RELAY_ARROW '>'

// What pg_record_read needs of a row, in this order.
#define PG_RECORD_COLUMNS                                                                          \
    "place, id, attempts, deaths, sent_at, due_at, expires_at, is_text, topic, headers::text,"     \
    " record, body"
#define PG_RECORD_COLUMN_COUNT 12

typedef struct {
    int64_t place;
    bytes id; // 16 bytes that no other row of its queue has ever had
    unsigned attempts, deaths;
    message *message;   // the caller's to free
    const char *defect; // why that is not the message as it was sent, or NULL
} pg_record;

// Zero-initialise it.
typedef struct {
    draft draft;
    buffer scratch;
} pg_record_reader;

pg_record pg_record_read(pg_record_reader *r, bytes queue, const pg_rows *rows, int row);
void pg_record_reader_free(pg_record_reader *r);

// Messages to store with one statement. Zero-initialise it.
typedef struct {
    size_t count;
    buffer columns[9];
} pg_batch;

// Copies the message. `target` is a canonical topic or the name of a queue. With a `dedup_id` that
// the target has seen, it will be dropped.
void pg_batch_add(pg_batch *b, bytes target, const message *m, bytes dedup_id);
// Queues the statement, if there is any message, and frees the batch for use again.
void pg_batch_send(pg_batch *b, pg_connection *c);
void pg_batch_free(pg_batch *b);
