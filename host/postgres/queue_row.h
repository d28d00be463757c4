// A message that is on loan from a queue of the server on which it takes effect needs no inbox. Its
// row is deleted in the same transaction, which can happen only once.
#pragma once

#include "message/message.h"
#include "postgres/connection.h"

// It points into the identity that it was read from.
typedef struct {
    bytes queue, id;
    int64_t place;
} pg_queue_row;

// Replaces the buffer's content with the FIELD_IDENTITY of the row's message.
void pg_queue_identity(const pg_server *s, const pg_queue_row *row, buffer *identity);
// Whether a FIELD_IDENTITY, which may be absent, is that of a row on this server.
bool pg_queue_row_of(const pg_server *s, bytes identity, pg_queue_row *row);

// Queues their deletion. It waits for any other transaction that has deleted one, and fails if one
// is gone, in a way that pg_inbox_repeated recognises. Above READ COMMITTED that may be a conflict.
void pg_queue_finish(pg_connection *c, const pg_queue_row *rows, size_t count);
// Sets `finished` for each row that is gone. Call it with no transaction open.
bool pg_queue_look(pg_connection *c, const pg_queue_row *rows, size_t count, bool *finished,
                   pg_error *e);
