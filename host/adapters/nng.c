// Plain NNG sockets: pull and sub supply a listener, and push and pub carry what handlers send. A
// message is its body and nothing else, and no peer confirms it.
#include "adapters/inbound.h"
#include "adapters/outbound.h"
#include "base/clock.h"
#include "base/limit.h"
#include "base/lock.h"
#include "base/thread.h"

#include <nng/nng.h>
#include <nng/protocol/pipeline0/pull.h>
#include <nng/protocol/pipeline0/push.h>
#include <nng/protocol/pubsub0/pub.h>
#include <nng/protocol/pubsub0/sub.h>
#include <nng/supplemental/tls/tls.h>
#include <openssl/x509.h>

#define MOST_AT_ONCE 512
// The most that NNG lets a socket queue. Past it, pub and sub drop messages.
#define QUEUE_LENGTH 8192
// A pub socket never pushes back, so it sends this many messages, then rests.
#define BURST 100
#define REST_NS (10 * NS_PER_MS)
// NNG discards what a closing socket has not written.
#define LINGER_NS (200 * NS_PER_MS)
// How far past the body limit a message is still read, to be dead-lettered. NNG hangs up on a
// larger one, and says nothing.
#define EXCESS_BYTES (64 << 20)
#define RECONNECT_MS 1000
#define CLOSE_WITHIN_S 2

typedef struct {
    int id;
    bool is_peer; // its protocol suits the socket
} caller;

typedef struct {
    adapter_link *link;
    nng_socket socket;
    bool listening, publishing, subscribing;
    int ready_fd;     // readable while the socket can receive, or send
    ranked_lock lock; // protects `callers` and `abandoned`, for NNG's callbacks
    ARRAY(caller) callers;
    bool abandoned; // `link` may be gone
    atomic_int peers;
    struct {
        nng_msg *body;
        uint64_t serial;
    } waiting[BURST];
    size_t waiting_count;
    int64_t opened_ns, sent_ns;
} session;

static atomic_bool stuck;

// A pipe that the protocol refuses has no ADD_POST, and one that ends at once may have it last.
static void on_pipe(nng_pipe pipe, nng_pipe_ev event, void *user) {
    session *s = user;
    lock_take(&s->lock);
    size_t i = 0;
    while (i < s->callers.count && s->callers.items[i].id != nng_pipe_id(pipe))
        i++;
    if (event == NNG_PIPE_EV_ADD_PRE) {
        ARRAY_PUSH(s->callers, (caller){.id = nng_pipe_id(pipe)});
    } else if (i < s->callers.count && event == NNG_PIPE_EV_ADD_POST) {
        s->callers.items[i].is_peer = true;
        s->peers++;
    } else if (i < s->callers.count) {
        s->peers -= s->callers.items[i].is_peer;
        ARRAY_REMOVE(s->callers, i);
    }
    if (!s->abandoned)
        link_wake(s->link);
    lock_drop(&s->lock);
}

static size_t receive(session *s, size_t most) {
    nng_msg *m;
    size_t count = 0, size = 0;
    for (; count < most && size < limits.batch_bytes &&
           nng_recvmsg(s->socket, &m, NNG_FLAG_NONBLOCK) == 0;
         count++) {
        inbound_begin(s->link->in, bytes_of(s->link->options.destination), NO_BYTES);
        inbound_deliver(s->link->in, &(arrival){.body = {nng_msg_body(m), nng_msg_len(m)}});
        size += nng_msg_len(m);
        nng_msg_free(m);
    }
    return count;
}

static void *close_socket(void *self) {
    nng_close(((session *)self)->socket);
    return NULL;
}

// libnng 1.5 never finishes closing a pipe that is between two reads of one message, and the
// thread that then waits is the one that clears up after every socket.
static bool close_or_abandon(session *s) {
    pthread_t closer;
    if (!thread_start(THREAD_ADAPTER, close_socket, s, &closer, &(fault){0})) {
        nng_close(s->socket);
        return true;
    }
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += CLOSE_WITHIN_S;
    if (pthread_timedjoin_np(closer, NULL, &deadline) == 0)
        return true;
    pthread_detach(closer);
    lock_take(&s->lock);
    s->abandoned = true;
    lock_drop(&s->lock);
    stuck = true;
    return false;
}

static bool is_stuck(void) {
    return stuck;
}

static void close_session(void *self) {
    session *s = self;
    for (size_t left = s->link->in ? QUEUE_LENGTH : 0, count; left && (count = receive(s, left));)
        left -= count;
    if (s->sent_ns && clock_monotonic_ns() - s->sent_ns < LINGER_NS)
        clock_sleep_ns(LINGER_NS);
    if (s->link->in && s->peers > 0)
        clock_sleep_ns(REST_NS); // for the reads that the draining began
    if (!close_or_abandon(s))
        return;
    for (size_t i = 0; i < s->waiting_count; i++)
        nng_msg_free(s->waiting[i].body);
    free(s->callers.items);
    free(s);
}

static int open_socket(session *s, const char *kind) {
    if (strcmp(kind, "pull") == 0)
        return nng_pull0_open(&s->socket);
    if (strcmp(kind, "push") == 0)
        return nng_push0_open(&s->socket);
    int error;
    if (strcmp(kind, "pub") == 0) {
        s->publishing = true;
        error = nng_pub0_open(&s->socket);
        return error ? error : nng_socket_set_int(s->socket, NNG_OPT_SENDBUF, QUEUE_LENGTH);
    }
    s->subscribing = true;
    bytes prefix = bytes_of(link_text(s->link, "prefix"));
    error = nng_sub0_open(&s->socket);
    error = error ? error : nng_socket_set_int(s->socket, NNG_OPT_RECVBUF, QUEUE_LENGTH);
    return error ? error : nng_socket_set(s->socket, NNG_OPT_SUB_SUBSCRIBE, prefix.ptr, prefix.len);
}

// A dialer always verifies its peer. A listener does if it is given an authority.
static int configure_tls(const session *s, nng_tls_config *config) {
    const char *ca = link_text(s->link, "tls.ca"), *key = link_text(s->link, "tls.keyText");
    ca = ca || s->listening ? ca : X509_get_default_cert_file();
    int error =
        nng_tls_config_auth_mode(config, ca ? NNG_TLS_AUTH_MODE_REQUIRED : NNG_TLS_AUTH_MODE_NONE);
    if (!error && ca)
        error = nng_tls_config_ca_file(config, ca);
    if (!error && key)
        error = nng_tls_config_own_cert(config, link_text(s->link, "tls.certificateText"), key, 0);
    return error;
}

static int make_tls(const session *s, const char *url, nng_tls_config **config) {
    nng_url *parts = NULL;
    int error = nng_url_parse(&parts, url);
    if (!error)
        error =
            nng_tls_config_alloc(config, s->listening ? NNG_TLS_MODE_SERVER : NNG_TLS_MODE_CLIENT);
    if (!error && !s->listening)
        error = nng_tls_config_server_name(*config, parts->u_hostname);
    nng_url_free(parts);
    return error ? error : configure_tls(s, *config);
}

static int listen_on(session *s, const char *url, nng_tls_config *tls) {
    nng_listener listener;
    int error = nng_listener_create(&listener, s->socket, url);
    if (!error && tls)
        error = nng_listener_set_ptr(listener, NNG_OPT_TLS_CONFIG, tls);
    return error ? error : nng_listener_start(listener, 0);
}

static int dial(session *s, const char *url, nng_tls_config *tls) {
    nng_dialer dialer;
    int error = nng_dialer_create(&dialer, s->socket, url);
    if (!error && tls)
        error = nng_dialer_set_ptr(dialer, NNG_OPT_TLS_CONFIG, tls);
    return error ? error : nng_dialer_start(dialer, NNG_FLAG_NONBLOCK);
}

static int start_endpoint(session *s, const char *url) {
    nng_tls_config *tls = NULL;
    int error = link_text(s->link, "tls") ? make_tls(s, url, &tls) : 0;
    if (!error)
        error = s->listening ? listen_on(s, url, tls) : dial(s, url, tls);
    if (tls)
        nng_tls_config_free(tls);
    return error;
}

static void *open_session(adapter_link *l, fault *f) {
    session *s = NEW(session);
    s->link = l;
    s->lock = (ranked_lock)RANKED_LOCK(LOCK_LEAF);
    s->listening = link_text(l, "listen") != NULL;
    s->opened_ns = clock_monotonic_ns();
    const char *url = link_text(l, s->listening ? "listen" : "url");
    // A stranger must not make the host hold that much.
    size_t largest = limits.body_bytes + (link_text(l, "anonymous") ? 0 : EXCESS_BYTES);
    int error = open_socket(s, link_text(l, "socket"));
    error = error ? error : nng_socket_set_size(s->socket, NNG_OPT_RECVMAXSZ, largest);
    error = error ? error : nng_socket_set_ms(s->socket, NNG_OPT_RECONNMAXT, RECONNECT_MS);
    for (nng_pipe_ev event = 0; !error && event < NNG_PIPE_EV_NUM; event++)
        error = nng_pipe_notify(s->socket, event, on_pipe, s);
    const char *readiness = l->in ? NNG_OPT_RECVFD : NNG_OPT_SENDFD;
    error = error ? error : nng_socket_get_int(s->socket, readiness, &s->ready_fd);
    error = error ? error : start_endpoint(s, url);
    if (error) {
        fault_set(f, FAULT_UNAVAILABLE, "cannot %s %s: %s", s->listening ? "listen on" : "dial",
                  url, nng_strerror(error));
        close_session(s);
        return NULL;
    }
    if (l->out)
        outbound_limit(l->out, BURST);
    return s;
}

// With no peer, messages wait in the store, where a pub socket would have dropped them.
static void transmit(session *s, int timeout_ms) {
    size_t sent = 0;
    while (sent < s->waiting_count && s->peers > 0 &&
           nng_sendmsg(s->socket, s->waiting[sent].body, NNG_FLAG_NONBLOCK) == 0)
        outbound_confirm(s->link->out, s->waiting[sent++].serial);
    s->waiting_count -= sent;
    memmove(s->waiting, s->waiting + sent, s->waiting_count * sizeof s->waiting[0]);
    if (!sent) {
        link_wait(s->link, s->waiting_count && s->peers > 0 ? s->ready_fd : -1, timeout_ms);
        return;
    }
    s->sent_ns = clock_monotonic_ns();
    if (s->publishing)
        clock_sleep_ns(REST_NS * (int64_t)sent / BURST);
}

static bool pump(void *self, const demand *d, int timeout_ms, fault *f) {
    session *s = self;
    if (s->peers > 0 || (d && s->listening)) {
        link_report(s->link, NULL);
    } else if (clock_monotonic_ns() - s->opened_ns > RECONNECT_MS * NS_PER_MS) {
        fault_set(f, FAULT_UNAVAILABLE, "no peer is connected");
        link_report(s->link, f);
    }
    if (!d) {
        transmit(s, timeout_ms);
        return true;
    }
    // A publisher cannot be held back, and the socket would drop its messages without a word.
    if (!d->room && !s->subscribing)
        link_wait(s->link, -1, 1);
    else if (!receive(s, MOST_AT_ONCE))
        link_wait(s->link, s->ready_fd, timeout_ms);
    return true;
}

static bool send_message(void *self, const departure *d, fault *f) {
    session *s = self;
    bytes body = message_body(d->message);
    nng_msg *m;
    int error = nng_msg_alloc(&m, body.len);
    if (error)
        return fault_set(f, FAULT_SYSTEM, "cannot send: %s", nng_strerror(error));
    memcpy(nng_msg_body(m), body.ptr, body.len);
    s->waiting[s->waiting_count].body = m;
    s->waiting[s->waiting_count++].serial = d->serial;
    return true;
}

const driver nng_driver = {
    .name = "nng",
    .reports = true,
    .forgetful = true,
    .open = open_session,
    .close = close_session,
    .is_stuck = is_stuck,
    .pump = pump,
    .send = send_message,
};
