#include "net/peer.h"

#include "base/memory.h"

#include <inttypes.h>

#define CHUNK_BYTES ((size_t)256 << 10)
// Unfinished input up to this size is copied in front of the next chunk.
#define CARRY_BYTES ((size_t)8 << 10)
// An output buffer up to this size is kept for the next time.
#define KEPT_BYTES ((size_t)1 << 10)
// How many times `linger_ms` a peer may go on sending after the last output.
#define LINGER_ROUNDS 3
#define NEVER INT64_MAX

// Every connection reads into this, so that only unfinished input takes memory of its own.
static char chunk[CARRY_BYTES + CHUNK_BYTES];

static void end_input(peer *p, const fault *problem) {
    if (p->deaf)
        return;
    peer_ignore(p);
    p->handlers->ended(p, problem);
}

static void deliver(peer *p, bytes input) {
    buffer held = p->in;
    p->in = (buffer){0};
    p->handlers->input(p, &input);
    if (!p->deaf && input.ptr == held.ptr) {
        p->in = held;
        return;
    }
    if (!p->deaf)
        buffer_append(&p->in, input);
    buffer_free(&held);
}

static void read_chunk(peer *p) {
    if (!stranger_may_read(&p->stranger, &p->stream))
        return;
    size_t before = p->in.len;
    bool own = before > CARRY_BYTES;
    char *start = own ? buffer_extend(&p->in, CHUNK_BYTES) - before : chunk;
    fault f;
    ssize_t got = stream_read(&p->stream, start + before, CHUNK_BYTES, &f);
    p->in.len = before + (own && got > 0 ? (size_t)got : 0);
    if (got < 0) {
        p->at_end = true;
        if (before)
            fault_set(&f, FAULT_INVALID, "the input ended part of the way through");
        end_input(p, before || f.code == FAULT_INVALID ? &f : NULL);
    } else if (got > 0) {
        p->read_ms = stream_now_ms();
        if (before && !own)
            memcpy(chunk, p->in.ptr, before);
        if (!p->deaf)
            deliver(p, (bytes){start, before + (size_t)got});
    }
}

// After a failed write the input is still read to its end, as it may hold acknowledgements.
static void write_output(peer *p) {
    ssize_t put = 0;
    fault f;
    if (!p->broken)
        put = stream_write(&p->stream, bytes_after(buffer_bytes(&p->out), p->out_done), &f);
    p->broken |= put < 0;
    if (put > 0) {
        p->out_done += (size_t)put;
        p->written += (uint64_t)put;
    }
    if (put > 0 || !p->writing)
        p->write_ms = stream_now_ms();
    if (p->broken || p->out_done == p->out.len) {
        p->out.len = p->out_done = 0;
        if (p->out.capacity > KEPT_BYTES)
            buffer_free(&p->out);
    }
    if (put)
        p->handlers->written(p);
}

static int64_t earlier(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static int64_t read_deadline(const peer *p) {
    if (p->shut_ms)
        return earlier(p->read_ms + p->linger_ms, p->shut_ms + LINGER_ROUNDS * p->linger_ms);
    if (p->deaf || !p->reading)
        return NEVER;
    int64_t deadline = p->expires_ms ? p->expires_ms : NEVER;
    if (p->in.len)
        deadline = earlier(deadline, p->read_ms + p->stall_ms);
    return p->silence_ms ? earlier(deadline, p->read_ms + p->silence_ms) : deadline;
}

static int64_t write_deadline(const peer *p) {
    if (!peer_drained(p))
        return p->patient && !p->finishing ? NEVER : p->write_ms + p->stall_ms;
    return p->beat_ms && !p->finishing && !p->broken ? p->write_ms + p->beat_ms : NEVER;
}

static void watch(struct event *event, bool *watching, bool wanted) {
    if (wanted && !*watching)
        event_add(event, NULL);
    else if (!wanted && *watching)
        event_del(event);
    *watching = wanted;
}

static void close_peer(peer *p) {
    event_free(p->reader);
    event_free(p->writer);
    event_free(p->timer);
    loop_cancel(&p->task);
    stranger_leave(&p->stranger);
    stream_close(&p->stream);
    buffer_free(&p->in);
    buffer_free(&p->out);
    p->handlers->closed(p);
}

// Brings the socket into line with the fields. It may free the peer.
static void proceed(peer *p) {
    loop_cancel(&p->task);
    if (!peer_drained(p))
        write_output(p);
    if (p->finishing && peer_drained(p) && (p->at_end || p->broken)) {
        close_peer(p);
        return;
    }
    // Closing with input unread would reset the connection, and destroy the last output.
    if (p->finishing && peer_drained(p) && !p->shut_ms) {
        stream_shut(&p->stream);
        p->shut_ms = p->read_ms = stream_now_ms();
    }
    stranger_hold(&p->stranger,
                  p->stream.tls_bytes + p->in.capacity + p->out.capacity + p->owner_bytes);
    bool reads = !p->at_end && (p->deaf || !p->paused) && !p->stranger.waiting;
    if (reads && !p->reading)
        p->read_ms = stream_now_ms();
    watch(p->reader, &p->reading, reads);
    watch(p->writer, &p->writing, !peer_drained(p) || (reads && p->stream.needs_write));
    // A timer that fires too early is only set again, so most calls leave it alone.
    int64_t deadline_ms = earlier(read_deadline(p), write_deadline(p));
    if (deadline_ms < p->timer_ms) {
        p->timer_ms = deadline_ms;
        loop_arm(p->timer, deadline_ms - stream_now_ms() + 1);
    }
}

static void on_task(loop_task *task) {
    proceed(CONTAINER_OF(task, peer, task));
}

static void on_socket(evutil_socket_t fd, short what, void *argument) {
    (void)fd;
    peer *p = argument;
    if (p->reading && (what & EV_READ || p->stream.needs_write))
        read_chunk(p);
    proceed(p);
}

static void on_timer(evutil_socket_t fd, short what, void *argument) {
    (void)fd, (void)what;
    peer *p = argument;
    p->timer_ms = NEVER;
    int64_t now_ms = stream_now_ms();
    fault f;
    // A last try, as the loop may have been busy, and a socket accepts a little before it polls.
    if (now_ms >= read_deadline(p) && !p->shut_ms)
        read_chunk(p);
    if (now_ms >= write_deadline(p) && !peer_drained(p))
        write_output(p);
    if (now_ms >= read_deadline(p)) {
        p->at_end |= p->shut_ms != 0;
        fault_set(&f, FAULT_UNAVAILABLE, "timed out waiting for %s",
                  p->in.len       ? "the rest of the input"
                  : p->expires_ms ? "the first input"
                                  : "a heart-beat");
        end_input(p, &f);
    } else if (now_ms >= write_deadline(p) && peer_drained(p)) {
        buffer_put(&p->out, '\n');
    } else if (now_ms >= write_deadline(p) && p->writing) {
        p->broken = true;
        fault_set(&f, FAULT_UNAVAILABLE, "the peer has read nothing for %" PRId64 " ms",
                  p->stall_ms);
        end_input(p, &f);
    }
    proceed(p);
}

static void on_resumed(stranger *s) {
    peer_update(CONTAINER_OF(s, peer, stranger));
}

// A stranger awaits no commit, so its owner finishes at once. Its last words get one try.
static void on_evicted(stranger *s, const fault *why) {
    peer *p = CONTAINER_OF(s, peer, stranger);
    end_input(p, why);
    if (!peer_drained(p))
        write_output(p);
    p->broken = true;
    proceed(p);
}

void peer_open(peer *p, const peer_handlers *handlers, const port *from, int socket,
               int64_t stall_ms) {
    static const stranger_handlers as_stranger = {on_resumed, on_evicted};
    stream s = stream_accept(socket, port_uses_tls(from));
    *p = (peer){
        .out = p->out,
        .expires_ms = stream_now_ms() + stall_ms,
        .stall_ms = stall_ms,
        .linger_ms = 1000,
        .handlers = handlers,
        .stream = s,
        .reader = event_new(loop_base(), s.fd, EV_READ | EV_PERSIST, on_socket, p),
        .writer = event_new(loop_base(), s.fd, EV_WRITE | EV_PERSIST, on_socket, p),
        .timer = evtimer_new(loop_base(), on_timer, p),
        .task.run = on_task,
        .write_ms = stream_now_ms(),
        .timer_ms = NEVER,
    };
    stranger_arrive(&p->stranger, &as_stranger, from);
    peer_update(p);
}

void peer_trust(peer *p) {
    stranger_leave(&p->stranger);
    p->expires_ms = 0;
}

void peer_update(peer *p) {
    if (p->stream.fd >= 0) // the `closed` handler may call this too
        loop_post(&p->task);
}

bool peer_drained(const peer *p) {
    return p->out.len == 0;
}

uint64_t peer_position(const peer *p) {
    return p->broken ? UINT64_MAX : p->written + p->out.len - p->out_done;
}

void peer_ignore(peer *p) {
    p->deaf = true;
    buffer_free(&p->in);
    peer_update(p);
}

void peer_finish(peer *p) {
    p->finishing = true;
    peer_ignore(p);
}
