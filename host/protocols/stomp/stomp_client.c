#include "protocols/stomp/stomp_client.h"

#include "net/stream.h"

#include <poll.h>

#define READ_BYTES ((size_t)256 << 10)

struct stomp_client {
    stream stream;
    int timeout_ms, wake_fd;
    char server[128];
    frame_parser parser;
    buffer in, out;
    size_t parsed; // of `in`
    bool ended;    // by `end`, which is reported once the frames before it have been
    fault end;
    bool feeds_lines, allows_nuls;
    int64_t beat_ms, silence_ms; // 0 for no heart-beats that way
    int64_t last_read_ms, last_write_ms;
};

static void drop_front(buffer *b, size_t count) {
    b->len -= count;
    if (count)
        memmove(b->ptr, b->ptr + count, b->len);
}

// Returns whether anything came.
static bool fill(stomp_client *c) {
    drop_front(&c->in, c->parsed);
    c->parsed = 0;
    ssize_t got = stream_read(&c->stream, buffer_extend(&c->in, READ_BYTES), READ_BYTES, &c->end);
    c->in.len -= READ_BYTES - (got > 0 ? (size_t)got : 0);
    c->ended |= got < 0;
    if (got > 0)
        c->last_read_ms = stream_now_ms();
    return got > 0;
}

// Lengthens a body up to the frame's true end. False if that has not come yet.
static bool take_nuls(frame *fr, bytes *rest) {
    if (!bytes_equal(fr->command, BYTES("MESSAGE")) || frame_get(fr, BYTES("content-length")).ptr)
        return true;
    const char *nul = fr->body.ptr + fr->body.len, *input_end = rest->ptr + rest->len;
    const char *end = memmem(nul, (size_t)(input_end - nul), "\0\n", 2);
    if (!end)
        return false;
    fr->body.len = (size_t)(end - fr->body.ptr);
    *rest = (bytes){end + 1, (size_t)(input_end - end - 1)};
    return true;
}

static frame_status parse(stomp_client *c, frame *out, fault *f) {
    bytes rest = bytes_after(buffer_bytes(&c->in), c->parsed);
    frame_status status = frame_parse(&c->parser, &rest, false, out, f);
    if (status == FRAME_READY && c->allows_nuls && !take_nuls(out, &rest))
        status = FRAME_PARTIAL;
    else
        c->parsed = c->in.len - rest.len;
    if (status == FRAME_READY && bytes_equal(out->command, BYTES("ERROR"))) {
        frame_read_error(out, f);
        return FRAME_BAD;
    }
    if (status == FRAME_PARTIAL && c->ended) {
        *f = c->end;
        return FRAME_BAD;
    }
    return status;
}

// A peer that hangs up has often said why first.
static bool explain_failure(stomp_client *c, fault *f) {
    while (fill(c)) {
    }
    frame unread;
    while (parse(c, &unread, f) == FRAME_READY) {
    }
    return false;
}

frame_writer stomp_client_begin(stomp_client *c, bytes command) {
    return frame_begin(&c->out, c->parser.version, command);
}

// Leaves in `rest` what it could not write.
static bool write_all(stomp_client *c, bytes *rest, fault *f) {
    while (rest->len) {
        ssize_t put = stream_write(&c->stream, *rest, f);
        if (put < 0)
            return explain_failure(c, f);
        *rest = bytes_after(*rest, (size_t)put);
        c->last_write_ms = stream_now_ms();
        if (put)
            continue;
        // The peer may not read until its own output has been read.
        struct pollfd wanted = {c->stream.fd, c->ended ? POLLOUT : POLLOUT | POLLIN, 0};
        if (poll(&wanted, 1, c->timeout_ms) == 0)
            return fault_set(f, FAULT_UNAVAILABLE, "the peer has read nothing for %d ms",
                             c->timeout_ms);
        if (wanted.revents & POLLIN)
            fill(c);
    }
    return true;
}

bool stomp_client_flush(stomp_client *c, fault *f) {
    bytes rest = buffer_bytes(&c->out);
    bool flushed = write_all(c, &rest, f);
    drop_front(&c->out, c->out.len - rest.len);
    return flushed;
}

static int64_t earlier(int64_t a, int64_t b) {
    return a < b ? a : b;
}

// Waits for input, a heart-beat that is due or the deadline. False means that the wait is over.
static bool await_input(stomp_client *c, int64_t deadline_ms) {
    int64_t until_ms = deadline_ms, now_ms = stream_now_ms();
    if (c->beat_ms)
        until_ms = earlier(until_ms, c->last_write_ms + c->beat_ms);
    if (c->silence_ms)
        until_ms = earlier(until_ms, c->last_read_ms + c->silence_ms);
    struct pollfd wanted[] = {{c->stream.fd, c->stream.needs_write ? POLLOUT : POLLIN, 0},
                              {c->wake_fd > 0 ? c->wake_fd : -1, POLLIN, 0}};
    poll(wanted, COUNT_OF(wanted), until_ms > now_ms ? (int)(until_ms - now_ms) : 0);
    if (wanted[0].revents)
        fill(c);
    now_ms = stream_now_ms();
    if (c->silence_ms && !c->ended && now_ms - c->last_read_ms >= c->silence_ms)
        c->ended = !fault_set(&c->end, FAULT_UNAVAILABLE, "the peer's heart-beats have stopped");
    return !wanted[1].revents && now_ms < deadline_ms;
}

frame_status stomp_client_next(stomp_client *c, int timeout_ms, frame *out, fault *f) {
    frame_status status = parse(c, out, f);
    if (status != FRAME_PARTIAL)
        return status;
    int64_t deadline_ms = stream_now_ms() + timeout_ms;
    for (bool waiting = true; waiting && status == FRAME_PARTIAL; status = parse(c, out, f)) {
        if (c->beat_ms && stream_now_ms() - c->last_write_ms >= c->beat_ms)
            buffer_put(&c->out, '\n');
        size_t unparsed = c->in.len - c->parsed;
        if (!stomp_client_flush(c, f))
            return FRAME_BAD;
        if (c->in.len - c->parsed == unparsed)
            waiting = await_input(c, deadline_ms);
    }
    return status;
}

static int64_t agreed_ms(int ours_ms, uint64_t theirs_ms) {
    if (!ours_ms || !theirs_ms)
        return 0;
    return (int64_t)theirs_ms > ours_ms ? (int64_t)theirs_ms : ours_ms;
}

static bool greet(stomp_client *c, const stomp_client_options *options, const char *host,
                  fault *f) {
    char beats[32];
    snprintf(beats, sizeof beats, "%d,%d", options->heart_beat_ms, options->heart_beat_ms);
    frame_writer w = stomp_client_begin(c, BYTES("CONNECT"));
    frame_put(w, BYTES("accept-version"), BYTES("1.2"));
    frame_put(w, BYTES("host"), bytes_of(options->virtual_host ? options->virtual_host : host));
    frame_put(w, BYTES("login"), bytes_of(options->login));
    frame_put(w, BYTES("passcode"), bytes_of(options->passcode));
    frame_put(w, BYTES("client-id"), bytes_of(options->client_id));
    frame_put(w, BYTES("heart-beat"), bytes_of(beats));
    frame_end(w);
    frame reply;
    frame_status status = stomp_client_next(c, options->timeout_ms, &reply, f);
    if (status == FRAME_BAD)
        return false;
    uint64_t sends_ms, wants_ms;
    if (status == FRAME_PARTIAL || !bytes_equal(reply.command, BYTES("CONNECTED")) ||
        !frame_heart_beats(&reply, &sends_ms, &wants_ms))
        return fault_set(f, FAULT_UNAVAILABLE, "%s did not answer CONNECT", options->url);
    // An older peer would misread escapes in headers.
    if (!bytes_equal(frame_get(&reply, BYTES("version")), BYTES("1.2")))
        return fault_set(f, FAULT_UNAVAILABLE, "%s does not speak STOMP 1.2", options->url);
    c->feeds_lines = bytes_start_with(bytes_after(buffer_bytes(&c->in), c->parsed), BYTES("\n"));
    snprintf(c->server, sizeof c->server, "%.*s", BYTES_QUOTE(frame_get(&reply, BYTES("server"))));
    c->beat_ms = (agreed_ms(options->heart_beat_ms, wants_ms) + 1) / 2;
    c->silence_ms = agreed_ms(options->heart_beat_ms, sends_ms) * 3;
    return true;
}

stomp_client *stomp_client_open(const stomp_client_options *options, fault *f) {
    port_address address;
    if (!port_parse(options->url, "tcp", "tls+tcp", &address, f))
        return NULL;
    stomp_client *c = NEW(stomp_client);
    c->timeout_ms = options->timeout_ms;
    c->parser.trusting = options->trusting;
    if (!stream_dial(&c->stream, &address, options->ca_path, options->timeout_ms, f) ||
        !greet(c, options, address.host, f)) {
        stomp_client_close(c);
        return NULL;
    }
    c->wake_fd = options->wake_fd;
    return c;
}

const char *stomp_client_server(const stomp_client *c) {
    return c->server;
}

void stomp_client_allow_nuls(stomp_client *c) {
    c->allows_nuls = c->feeds_lines;
}

void stomp_client_close(stomp_client *c) {
    if (!c)
        return;
    stream_close(&c->stream);
    frame_parser_free(&c->parser);
    buffer_free(&c->in);
    buffer_free(&c->out);
    free(c);
}
