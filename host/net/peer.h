// An accepted connection on the loop's thread: buffers, back-pressure, timeouts and a close that
// lets the last words arrive. An idle one holds no buffers. It is a stranger until peer_trust,
// which must come within `stall_ms`.
#pragma once

#include "base/buffer.h"
#include "net/loop.h"
#include "net/port.h"
#include "net/stranger.h"
#include "net/stream.h"

typedef struct peer peer;

// None of these is called from inside a peer_ function.
typedef struct {
    // Takes what it can from the front of `input`. The rest comes again, with more.
    void (*input)(peer *p, bytes *input);
    // Some output has been written.
    void (*written)(peer *p);
    // No more input will come. `problem` is NULL at a clean end. Call peer_finish, now or later.
    void (*ended)(peer *p, const fault *problem);
    // The socket is closed, after peer_finish. The peer may be freed.
    void (*closed)(peer *p);
} peer_handlers;

// Embed it. The owner may set the fields down to the blank line, and then calls peer_update, which
// `input` need not do. It may read `written`, and `broken`, which says that writing has failed.
struct peer {
    buffer out;         // append to it
    bool paused;        // nothing is read meanwhile
    bool patient;       // output may wait for any length of time, until peer_finish
    int64_t stall_ms;   // how long input may stop part of the way, or output may wait
    int64_t silence_ms; // if not 0, how long there may be no input at all
    int64_t beat_ms;    // if not 0, a newline is written after this long without output
    int64_t linger_ms;  // after the last output, how long to wait for the peer to hang up
    size_t owner_bytes; // what the owner holds for unfinished input

    struct server *server; // with the links, its server's
    peer *prev, *next;
    const peer_handlers *handlers;
    stream stream;
    stranger stranger;
    int64_t expires_ms; // while it is a stranger, when the input ends
    struct event *reader, *writer, *timer;
    loop_task task;
    buffer in;
    size_t out_done;  // of `out`
    uint64_t written; // since the connection began
    int64_t read_ms, write_ms, shut_ms, timer_ms;
    bool reading, writing, deaf, at_end, broken, finishing;
};

// The peer is zeroed, but for any first output.
void peer_open(peer *p, const peer_handlers *handlers, const port *from, int socket,
               int64_t stall_ms);
// It has shown a token, or needs none.
void peer_trust(peer *p);
// Writes soon, once for any number of calls, and applies the fields.
void peer_update(peer *p);
// Whether all the output has been written.
bool peer_drained(const peer *p);
// What `written` will be once everything appended so far has been written.
uint64_t peer_position(const peer *p);
// Discards all further input.
void peer_ignore(peer *p);
// Closes once the output is written, or cannot be.
void peer_finish(peer *p);
