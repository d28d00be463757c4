#include "base/limit.h"
#include "base/log.h"
#include "net/server.h"
#include "net/stomp.h"

#include <semaphore.h>
#include <utlist.h>

// How long the host's exit waits for a peer to read its last replies, and then to hang up.
#define CLOSING_STALL_MS 1000
#define CLOSING_LINGER_MS 50

// Listeners start on these while the rest of a large read is being parsed.
#define BATCH_MESSAGES 128

struct stomp_server {
    server server;
    broker *broker;
    server_options options;
    port *port;
    fault *failure; // while it opens
    session *sessions;
    bool closing;
    sem_t emptied;
};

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
    stomp_server *owner = s->server;
    delivery_abandon(s);
    DL_DELETE(owner->sessions, s);
    frame_parser_free(&s->parser);
    free(s->client_id);
    free(s);
    port_forget(owner->port);
    if (owner->closing && !owner->sessions)
        sem_post(&owner->emptied);
}

static void accept_session(void *user, int socket) {
    static const peer_handlers handlers = {on_input, on_written, on_ended, on_closed};
    stomp_server *owner = user;
    session *s = NEW(session);
    s->server = owner;
    s->broker = owner->broker;
    peer_open(&s->peer, &handlers, stream_accept(socket, port_uses_tls(owner->port)),
              owner->options.stall_ms);
    s->peer.expires_ms = stream_now_ms() + owner->options.stall_ms;
    DL_APPEND(owner->sessions, s);
}

static void open_port(void *argument) {
    stomp_server *owner = argument;
    port_options options = {.url = owner->options.url,
                            .scheme = "tcp",
                            .tls_scheme = "tls+tcp",
                            .max_connections = owner->options.max_connections,
                            .accept = accept_session,
                            .user = owner};
    owner->port = port_open(&options, owner->failure);
}

static void stop_sessions(void *argument) {
    stomp_server *owner = argument;
    port_stop(owner->port);
    for (session *s = owner->sessions; s; s = s->next)
        s->stopped = true;
}

static void end_sessions(void *argument) {
    stomp_server *owner = argument;
    stop_sessions(owner);
    owner->closing = true;
    fault f;
    server_stopping(&f);
    for (session *s = owner->sessions; s; s = s->next) {
        s->peer.stall_ms = CLOSING_STALL_MS;
        s->peer.linger_ms = CLOSING_LINGER_MS;
        session_fail(s, NO_BYTES, &f);
        peer_update(&s->peer);
    }
    if (!owner->sessions)
        sem_post(&owner->emptied);
}

static void close_port(void *argument) {
    port_close(((stomp_server *)argument)->port);
}

static void check_sessions(void *argument) {
    fault f;
    for (session *s = ((stomp_server *)argument)->sessions; s; s = s->next)
        if (s->connected && (!access_valid(&s->pass, &f) || !subscription_check_access(s, &f)))
            end_with_error(s, NO_BYTES, &f, OUTCOME_RETURNED);
}

static void stop(server *self) {
    loop_call(stop_sessions, self);
}

static void refresh(server *self) {
    loop_call(check_sessions, self);
}

static void close_server(server *self) {
    stomp_server *owner = (stomp_server *)self;
    sem_init(&owner->emptied, 0, 0);
    loop_call(end_sessions, owner);
    while (sem_wait(&owner->emptied) != 0) {
    }
    loop_call(close_port, owner);
    sem_destroy(&owner->emptied);
    free(owner);
    loop_release();
}

server *stomp_server_open(broker *b, const server_options *options, fault *f) {
    if (!loop_hold(f))
        return NULL;
    stomp_server *owner = NEW(stomp_server);
    *owner = (stomp_server){.server = {.stop = stop, .close = close_server, .refresh = refresh},
                            .broker = b,
                            .options = *options,
                            .failure = f};
    loop_call(open_port, owner);
    if (!owner->port) {
        free(owner);
        loop_release();
        return NULL;
    }
    snprintf(owner->server.url, PORT_URL_SIZE, "%s", port_url(owner->port));
    return &owner->server;
}
