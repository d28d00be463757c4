// One client of the STOMP port, and the frames that its session has for it. All of this runs on the
// loop's thread.
#pragma once

#include "frame/frame.h"
#include "session/session.h"

typedef struct {
    peer peer;
    broker *broker;
    frame_parser parser; // holds the version
    session *session;    // NULL until CONNECT
    bool stopped;        // the host is stopping
    bool turned_away;    // it ended with no session
} stomp_connection;

// A session's replies are whole frames.
extern const session_protocol stomp_connection_protocol;

static inline stomp_connection *stomp_connection_of(peer *p) {
    return CONTAINER_OF(p, stomp_connection, peer);
}

// Reads the value that a MESSAGE frame's `ack` header had.
bool stomp_connection_read_ack(bytes ack, bytes *subscription_id, uint64_t *number);
