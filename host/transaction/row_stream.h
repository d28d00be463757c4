// The rows of one read of committed data, taken one at a time in constant memory. They all come
// from one state of the database. They are read as they are wanted while that is in nobody's way,
// and otherwise the rest wait in a temporary file.
#pragma once

#include "transaction/types.h"

typedef struct row_stream row_stream;

// Follows transaction_open_peek, and ends that statement. `s` gives the text, the parameters and
// the limits, and its `stop` must outlast the stream. Returns the error if it has failed before
// any row. `*out` is set first, so that the caller can close it even if a callback jumps out.
const statement_error *row_stream_open(transaction *t, statement *s, row_stream **out);
void row_stream_close(row_stream *r);
// The next row, which lasts until the next call; or NULL at the end, or with `*error` set.
const cell *row_stream_next(row_stream *r, const statement_error **error);
// Once there has been a row.
const char *const *row_stream_columns(const row_stream *r, int *count);
bool row_stream_holds_connection(const row_stream *r);
// Reads all that is left, and gives the connection back. Call it before waiting for another.
void row_stream_let_go(row_stream *r);
