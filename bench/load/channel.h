// A blocking connection to the port in the options, and a loop that keeps several of them busy.
#pragma once

#include "base/buffer.h"

#include <openssl/ssl.h>
#include <stdint.h>

typedef struct {
    int fd;
    SSL *tls;
    buffer out; // not yet written
    buffer in;  // read, of which the first `taken` bytes are done with
    size_t taken;
    int64_t unanswered; // requests
} channel;

void channel_open(channel *c);
void channel_flush(channel *c);
// Waits for more input.
void channel_fill(channel *c);

static inline bytes channel_unread(const channel *c) {
    return bytes_after(buffer_bytes(&c->in), c->taken);
}

typedef struct {
    void (*greet)(channel *c); // optional
    void (*request)(buffer *out, int64_t first_id, int64_t count);
    // Takes one successful reply, or returns false if no whole one has been read.
    bool (*reply)(channel *c);
} protocol;

// Sends every order, keeping the window full, until the last is confirmed.
void channel_pump(const protocol *p);
