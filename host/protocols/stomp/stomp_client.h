// A blocking STOMP client, over TCP or TLS. One thread at a time may use it.
#pragma once

#include "frame/frame.h"

typedef struct stomp_client stomp_client;

typedef struct {
    const char *url;                          // tcp://HOST:PORT or tls+tcp://HOST:PORT
    const char *ca_path;                      // or NULL for the system's authorities
    const char *login, *passcode, *client_id; // each may be NULL
    const char *virtual_host;                 // or NULL for the URL's host
    int timeout_ms;                           // for connecting, and for a write that stalls
    int heart_beat_ms; // 0 for none. Beats are sent and checked inside stomp_client_next
    int wake_fd;       // if above 0, stomp_client_next returns early while this is readable
    bool trusting;     // see frame_parser
} stomp_client_options;

// Connects, and waits for CONNECTED.
stomp_client *stomp_client_open(const stomp_client_options *options, fault *f);
void stomp_client_close(stomp_client *c);
// How the peer named itself in CONNECTED, or "".
const char *stomp_client_server(const stomp_client *c);
// For a peer that sends text with NULs in it and no content-length. If it puts a line feed after
// each frame, as CONNECTED shows, such a body then runs to the NUL that has one.
void stomp_client_allow_nuls(stomp_client *c);
// Begins a frame, to be ended with frame_end or frame_end_with. It leaves with the next flush.
frame_writer stomp_client_begin(stomp_client *c, bytes command);
// After a failure, the next flush goes on from the first byte that was not written.
bool stomp_client_flush(stomp_client *c, fault *f);
// The next frame, which lasts until the next flush or call of this. If none has been read yet, it
// flushes and waits: FRAME_PARTIAL means that none came in time. FRAME_BAD ends the connection,
// and is also what an ERROR frame gives.
frame_status stomp_client_next(stomp_client *c, int timeout_ms, frame *out, fault *f);
