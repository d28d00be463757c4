// Connections that have shown no token, on every port together, and the memory that they may hold.
// It comes from two rooms: one for TLS sessions and the heads of requests, and one for webhooks'
// larger bodies. When a room is full, strangers wait unread, and the newest is let in first. While
// any waits, one that has dawdled is evicted. All of this runs on the loop's thread.
#pragma once

#include "net/stream.h"

typedef struct stranger stranger;

// Neither is called from inside a stranger_ function, but for stranger_evict_from.
typedef struct {
    // It is no longer `waiting`.
    void (*resume)(stranger *s);
    // Close the connection now. It has already left.
    void (*evict)(stranger *s, const fault *why);
} stranger_handlers;

typedef enum { ROOM_HEADS, ROOM_BODIES } stranger_room;

// Embed it. A zeroed one, or one that has left, is trusted: it may always read, at no charge.
struct stranger {
    bool waiting; // the owner must not watch its socket for input
    bool busy;    // the owner sets this while the host owes it an answer, and cannot evict it

    const stranger_handlers *handlers;
    const void *port;
    stranger_room room, wanted_room;
    size_t held, reserved, wanted; // bytes
    uint64_t turn;                 // of its request among all of them, or 0 before any input
    int64_t since_ms;
    stranger *prev, *next, *waiting_prev, *waiting_next;
};

void stranger_arrive(stranger *s, const stranger_handlers *handlers, const void *port);
// It has shown a token, or has closed. This may be repeated.
void stranger_leave(stranger *s);

static inline bool stranger_is(const stranger *s) {
    return s->handlers != NULL;
}

// Ask before each read. After a refusal it is `waiting`, or else may ask again at the next event.
bool stranger_may_read(stranger *s, const stream *from);
// States all that it holds now. It is charged that, or what it has reserved if that is more.
void stranger_hold(stranger *s, size_t size);
// Reserves room for a body, at once or after `waiting`.
void stranger_reserve_body(stranger *s, size_t size);
// It has made enough headway not to count as dawdling.
void stranger_advance(stranger *s);
// Its request is over, and it has freed the body.
void stranger_rest(stranger *s);
// Evicts the one that has dawdled longest on this port, if any has.
bool stranger_evict_from(const void *port);
