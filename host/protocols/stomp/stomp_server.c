#include "base/limit.h"
#include "base/log.h"
#include "protocols/stomp/stomp.h"

// Listeners start on these while the rest of a large read is being parsed.
#define BATCH_MESSAGES 128

void session_end(session *s, outcome unacknowledged) {
    batch_submit(s);
    if (s->ending)
        return;
    s->ending = s->stopped = true;
    peer_ignore(&s->peer);
    command_abort_all(s);
    subscription_close_all(s, unacknowledged);
    batch_regulate(s);
}

static void end_with_error(session *s, bytes receipt, const fault *f, outcome unacknowledged) {
    batch_submit(s);
    if (s->ending)
        return;
    frame_writer w = session_begin(s, batch_replies(), BYTES("ERROR"));
    frame_put(w, BYTES("receipt-id"), receipt);
    if (!s->connected)
        frame_put(w, BYTES("version"), BYTES("1.0,1.1,1.2"));
    frame_end_error(w, f);
    session_end(s, unacknowledged);
}

// Ends it with an ERROR frame, after the replies to earlier frames. `receipt` may be absent.
static void session_fail(session *s, bytes receipt, const fault *f) {
    if (!s->ending && !s->stopped)
        log_warn("closing a STOMP connection: %s", f->text);
    end_with_error(s, receipt, f, s->stopped ? OUTCOME_RETURNED : OUTCOME_DROPPED);
}

// A frame of many short lines takes more to index than to hold.
static size_t parser_bytes(const frame_parser *p) {
    return p->lines.capacity * sizeof *p->lines.items +
           p->headers.capacity * sizeof *p->headers.items + p->unescaped.capacity;
}

static void on_input(peer *p, bytes *input) {
    session *s = CONTAINER_OF(p, session, peer);
    frame fr;
    fault f;
    for (frame_status status; !s->ending && (status = frame_parse(&s->parser, input, false, &fr,
                                                                  &f)) != FRAME_PARTIAL;) {
        if (status == FRAME_BAD || !command_run(s, &fr, &f))
            session_fail(s, frame_get(&fr, BYTES("receipt")), &f);
        else if (batch_message_count() >= BATCH_MESSAGES)
            batch_submit(s);
    }
    if (!s->connected && input->len > limits.header_bytes) {
        fault_set(&f, FAULT_INVALID, "the first frame must be CONNECT, with no body");
        session_fail(s, NO_BYTES, &f);
    }
    p->owner_bytes = parser_bytes(&s->parser);
    batch_submit(s);
    delivery_proceed(s);
}

static void on_written(peer *p) {
    session *s = CONTAINER_OF(p, session, peer);
    if (peer_drained(p))
        s->reply_bytes = 0;
    batch_regulate(s);
    delivery_proceed(s);
}

static void on_ended(peer *p, const fault *problem) {
    session *s = CONTAINER_OF(p, session, peer);
    if (problem)
        session_fail(s, NO_BYTES, problem);
    else
        session_end(s, OUTCOME_DROPPED);
}

static void on_closed(peer *p) {
    session *s = CONTAINER_OF(p, session, peer);
    delivery_abandon(s);
    server_forget(&s->peer);
    frame_parser_free(&s->parser);
    free(s->client_id);
    free(s);
}

static peer *accept_session(broker *b, const port *from) {
    (void)from;
    session *s = NEW(session);
    s->broker = b;
    return &s->peer;
}

static void stop_session(peer *p) {
    CONTAINER_OF(p, session, peer)->stopped = true;
}

static void end_session(peer *p) {
    fault f;
    server_stopping(&f);
    session_fail(CONTAINER_OF(p, session, peer), NO_BYTES, &f);
}

static void check_session(peer *p) {
    session *s = CONTAINER_OF(p, session, peer);
    fault f;
    if (s->connected && (!access_valid(&s->pass, &f) || !subscription_check_access(s, &f)))
        end_with_error(s, NO_BYTES, &f, OUTCOME_RETURNED);
}

const server_protocol stomp_protocol = {
    .handlers = {on_input, on_written, on_ended, on_closed},
    .accept = accept_session,
    .stop = stop_session,
    .end = end_session,
    .refresh = check_session,
};
