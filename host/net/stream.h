// A non-blocking socket, with or without TLS.
#pragma once

#include "base/bytes.h"
#include "base/clock.h"
#include "base/fault.h"
#include "net/port_address.h"

#include <openssl/ssl.h>

// A read with this much room leaves nothing behind in the TLS layer, where polling cannot see it.
#define STREAM_READ_MIN 16384

typedef struct {
    int fd;
    SSL *tls;         // or NULL
    bool needs_write; // TLS cannot go on reading until the socket is writable
    bool accepts_tls; // it gets its session with its first input
    size_t tls_bytes; // the memory that an accepted session holds
} stream;

// The clock of every network timeout.
static inline int64_t stream_now_ms(void) {
    return clock_monotonic_ns() / NS_PER_MS;
}

// Takes an accepted socket. The TLS handshake happens within the first reads.
stream stream_accept(int socket, bool tls);
// These return the bytes moved: 0 if the call would block, and -1 at the end or on a fault.
ssize_t stream_read(stream *s, char *into, size_t room, fault *f);
ssize_t stream_write(stream *s, bytes data, fault *f);
// Tells the peer that nothing more will be written.
void stream_shut(stream *s);
void stream_close(stream *s);

// Waits for the socket to have one of poll's events, and returns false if it has none in time.
bool stream_await(const stream *s, short events, int timeout_ms);
// Connects and verifies the peer, blocking for at most `timeout_ms` at each step. After a failure
// there is nothing to close.
bool stream_dial(stream *s, const port_address *address, const char *ca_path, int timeout_ms,
                 fault *f);
