#include "protocols/stomp/stomp_server.h"

#include "base/limit.h"
#include "base/log.h"
#include "protocols/stomp/stomp_command.h"

static bool has_ended(const stomp_connection *c) {
    return c->session ? session_ended(c->session) : c->turned_away;
}

static void end(stomp_connection *c, outcome unacknowledged) {
    if (c->session) {
        session_end(c->session, unacknowledged);
    } else {
        c->turned_away = true;
        peer_finish(&c->peer);
    }
}

// The ERROR frame follows the replies to earlier frames. `receipt` may be absent.
static void end_with_error(stomp_connection *c, bytes receipt, const fault *f,
                           outcome unacknowledged) {
    if (c->session ? !session_flush(c->session) : c->turned_away)
        return;
    buffer *out = c->session ? session_replies(c->session) : &c->peer.out;
    frame_writer w = frame_begin(out, c->parser.version, BYTES("ERROR"));
    frame_put(w, BYTES("receipt-id"), receipt);
    if (!c->session)
        frame_put(w, BYTES("version"), BYTES("1.0,1.1,1.2"));
    frame_end_error(w, f);
    end(c, unacknowledged);
}

static void fail(stomp_connection *c, bytes receipt, const fault *f) {
    if (!has_ended(c) && !c->stopped)
        log_warn("closing a STOMP connection: %s", f->text);
    end_with_error(c, receipt, f, c->stopped ? OUTCOME_RETURNED : OUTCOME_DROPPED);
}

// A frame of many short lines takes more to index than to hold.
static size_t parser_bytes(const frame_parser *p) {
    return p->lines.capacity * sizeof *p->lines.items +
           p->headers.capacity * sizeof *p->headers.items + p->unescaped.capacity;
}

static void proceed(peer *p) {
    session *s = stomp_connection_of(p)->session;
    if (s)
        session_proceed(s);
}

static void on_input(peer *p, bytes *input) {
    stomp_connection *c = stomp_connection_of(p);
    frame fr;
    fault f;
    while (!has_ended(c)) {
        frame_status status = frame_parse(&c->parser, input, false, &fr, &f);
        if (status == FRAME_PARTIAL)
            break;
        if (status == FRAME_BAD || !stomp_command_run(c, &fr, &f))
            fail(c, frame_get(&fr, BYTES("receipt")), &f);
    }
    if (!c->session && input->len > limits.header_bytes) {
        fault_set(&f, FAULT_INVALID, "the first frame must be CONNECT, with no body");
        fail(c, NO_BYTES, &f);
    }
    p->owner_bytes = parser_bytes(&c->parser);
    proceed(p);
}

static void on_ended(peer *p, const fault *problem) {
    if (problem)
        fail(stomp_connection_of(p), NO_BYTES, problem);
    else
        end(stomp_connection_of(p), OUTCOME_DROPPED);
}

static void on_closed(peer *p) {
    stomp_connection *c = stomp_connection_of(p);
    if (c->session)
        session_close(c->session);
    server_forget(p);
    frame_parser_free(&c->parser);
    free(c);
}

static peer *accept_connection(void *context, const port *from) {
    (void)from;
    stomp_connection *c = NEW(stomp_connection);
    c->broker = context;
    return &c->peer;
}

static void stop_connection(peer *p) {
    stomp_connection *c = stomp_connection_of(p);
    c->stopped = true;
    if (c->session)
        session_stop(c->session);
}

static void end_connection(peer *p) {
    fault f;
    server_stopping(&f);
    fail(stomp_connection_of(p), NO_BYTES, &f);
}

static void check_connection(peer *p) {
    stomp_connection *c = stomp_connection_of(p);
    fault f;
    if (c->session && !session_allowed(c->session, &f))
        end_with_error(c, NO_BYTES, &f, OUTCOME_RETURNED);
}

const server_protocol stomp_server_protocol = {
    .handlers = {on_input, proceed, on_ended, on_closed},
    .accept = accept_connection,
    .stop = stop_connection,
    .end = end_connection,
    .refresh = check_connection,
};
