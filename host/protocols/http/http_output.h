// What a connection has yet to write. This runs on the loop's thread.
#pragma once

#include "base/buffer.h"
#include "net/stream.h"

// An idle connection's buffers are no larger than this.
#define HTTP_KEPT_BYTES 2048

// Zero-initialise it.
typedef struct {
    buffer text; // append to it; it is empty only when everything is written
    buffer next; // a large body, which follows its head
    size_t sent; // of `text`
} http_output;

// Adds a body after its head. If `holder` has it and it is large, this takes that instead of a
// copy.
void http_output_add_body(http_output *o, bytes body, buffer *holder);
// Writes what the socket will take, and returns what stream_write does.
ssize_t http_output_write(http_output *o, stream *to);
size_t http_output_capacity(const http_output *o);
void http_output_free(http_output *o);

// Empties any of a connection's buffers.
static inline void http_buffer_empty(buffer *b) {
    if (b->capacity > HTTP_KEPT_BYTES)
        buffer_free(b);
    b->len = 0;
}
