// The NNG port: a REP socket with a context for each request in progress. Only one context receives
// at a time, which keeps each producer's requests in order; not receiving is the back-pressure.
#include "base/limit.h"
#include "base/log.h"
#include "net/loop.h"
#include "net/nng_request.h"
#include "net/server.h"
#include "net/stream.h"
#include "net/tls.h"

#include <nng/nng.h>
#include <nng/protocol/reqrep0/rep.h>
#include <nng/supplemental/tls/tls.h>
#include <uthash.h>

#define IPC_SCHEME "ipc://"
#define REQUESTS_MAX 1024
// A reply waits only if its peer has left a whole socket buffer of them unread.
#define REPLY_TIMEOUT_MS 1000
// NNG cannot say when a reply has left, and drops it if the socket closes first.
#define LINGER_MS 50

typedef struct nng_server nng_server;

typedef struct exchange {
    nng_server *owner;
    struct exchange *next_made, *next_idle;
    nng_ctx context;
    nng_aio *aio;
    nng_pipe pipe;
    bool replying;
    buffer receipt;
    const commit_proof *proof;
    fault failure; // when there is no proof
    confirm confirm;
    loop_task task;
} exchange;

// A connection that has not yet made a request that its credentials admit.
typedef struct {
    UT_hash_handle hh;
    nng_pipe pipe;
    int64_t since_ms;
    bool evicted;
} stranger;

struct nng_server {
    server server;
    broker *broker;
    port_address address; // unless it listens on IPC
    size_t cap;
    _Atomic size_t connections;
    int64_t stall_ms;
    buffer pem; // what it serves, if it uses TLS
    nng_socket socket;
    struct event *sweeper;
    nng_request request; // the receiving exchange's

    pthread_mutex_t lock; // protects the rest. Never held while calling the broker
    pthread_cond_t quiet;
    exchange *made, *idle;
    size_t busy; // exchanges between a request and the end of its reply
    bool receiving, stopped;
    int64_t replied_ms;
    stranger *strangers;
};

static void on_aio(void *argument);
static void send_reply(loop_task *task);
static void committed(confirm *self, const commit_proof *proof);
static void refused(confirm *self, const fault *why);

static exchange *take_idle(nng_server *n) {
    exchange *e = n->idle;
    if (e) {
        n->idle = e->next_idle;
        return e;
    }
    e = NEW(exchange);
    *e = (exchange){.owner = n,
                    .next_made = n->made,
                    .confirm = {.committed = committed, .refused = refused},
                    .task.run = send_reply};
    if (nng_aio_alloc(&e->aio, on_aio, e) != 0 || nng_ctx_open(&e->context, n->socket) != 0)
        abort(); // out of memory
    n->made = e;
    return e;
}

static void receive_next(nng_server *n) {
    bool congested = broker_congested(n->broker);
    pthread_mutex_lock(&n->lock);
    if (!n->receiving && !n->stopped && n->busy < REQUESTS_MAX && !(congested && n->busy)) {
        n->receiving = true;
        exchange *e = take_idle(n);
        e->replying = false;
        nng_aio_set_timeout(e->aio, NNG_DURATION_INFINITE);
        nng_ctx_recv(e->context, e->aio);
    }
    pthread_mutex_unlock(&n->lock);
}

static void retire(exchange *e) {
    nng_server *n = e->owner;
    pthread_mutex_lock(&n->lock);
    e->next_idle = n->idle;
    n->idle = e;
    n->replied_ms = stream_now_ms();
    if (--n->busy == 0)
        pthread_cond_broadcast(&n->quiet);
    bool resumes = !n->receiving;
    pthread_mutex_unlock(&n->lock);
    if (resumes)
        receive_next(n);
}

static void send_reply(loop_task *task) {
    exchange *e = CONTAINER_OF(task, exchange, task);
    buffer text = {0};
    bytes receipt = {e->receipt.ptr, e->receipt.len};
    if (e->proof)
        frame_write_receipt(&text, STOMP_1_2, receipt);
    else
        frame_write_error(&text, STOMP_1_2, receipt, &e->failure);
    e->proof = NULL;
    nng_msg *reply;
    if (nng_msg_alloc(&reply, text.len) != 0)
        abort();
    memcpy(nng_msg_body(reply), text.ptr, text.len);
    buffer_free(&text);
    buffer_free(&e->receipt);
    e->replying = true;
    nng_aio_set_msg(e->aio, reply);
    nng_aio_set_timeout(e->aio, REPLY_TIMEOUT_MS);
    nng_ctx_send(e->context, e->aio);
}

static void committed(confirm *self, const commit_proof *proof) {
    exchange *e = CONTAINER_OF(self, exchange, confirm);
    e->proof = proof;
    loop_post(&e->task);
}

static void refused(confirm *self, const fault *why) {
    exchange *e = CONTAINER_OF(self, exchange, confirm);
    e->failure = *why;
    loop_post(&e->task);
}

static stranger *find_stranger(const nng_server *n, nng_pipe pipe) {
    stranger *s;
    HASH_FIND(hh, n->strangers, &pipe, sizeof pipe, s);
    return s;
}

static void forget_stranger(nng_server *n, stranger *s) {
    if (s)
        HASH_DEL(n->strangers, s);
    free(s);
}

// A request is dropped unanswered if its reply could not leave, as REQ will send it again.
static bool begin_request(exchange *e, bool admitted) {
    nng_server *n = e->owner;
    pthread_mutex_lock(&n->lock);
    stranger *s = find_stranger(n, e->pipe);
    bool answerable = !n->stopped && !(s && s->evicted);
    if (answerable && admitted)
        forget_stranger(n, s);
    n->busy++;
    pthread_mutex_unlock(&n->lock);
    return answerable;
}

static void take_request(exchange *e) {
    nng_server *n = e->owner;
    nng_request *r = &n->request;
    nng_msg *text = nng_aio_get_msg(e->aio);
    e->pipe = nng_msg_get_pipe(text);
    fault f;
    bool ok = nng_request_read(r, (bytes){nng_msg_body(text), nng_msg_len(text)}, &f);
    nng_msg_free(text);
    submission work = {.messages = r->messages.items,
                       .message_count = r->messages.count,
                       .dedup_id = r->dedup_id.len ? buffer_bytes(&r->dedup_id) : NO_BYTES,
                       .confirm = &e->confirm};
    if (!begin_request(e, r->admitted)) {
        nng_request_discard(r);
        retire(e);
    } else {
        e->receipt = r->receipt;
        r->receipt = (buffer){0};
        if (!ok || !broker_submit(n->broker, &work, &f)) {
            nng_request_discard(r);
            if (f.code == FAULT_DENIED)
                log_warn("refused an NNG request: %s", f.text);
            refused(&e->confirm, &f);
        }
    }
    pthread_mutex_lock(&n->lock);
    n->receiving = false;
    pthread_mutex_unlock(&n->lock);
    receive_next(n);
}

static void on_aio(void *argument) {
    exchange *e = argument;
    int error = nng_aio_result(e->aio);
    if (!e->replying) {
        if (!error) // else the socket is closing
            take_request(e);
        return;
    }
    if (error) {
        nng_msg_free(nng_aio_get_msg(e->aio));
        nng_pipe_close(e->pipe);
    }
    retire(e);
}

static void on_pipe(nng_pipe pipe, nng_pipe_ev event, void *argument) {
    nng_server *n = argument;
    if (event == NNG_PIPE_EV_ADD_PRE && ++n->connections > n->cap) {
        log_warn("%s has reached its limit of %zu connections", n->server.url, n->cap);
        nng_pipe_close(pipe);
        return;
    }
    pthread_mutex_lock(&n->lock);
    if (event == NNG_PIPE_EV_ADD_PRE) {
        stranger *s = NEW(stranger);
        *s = (stranger){.pipe = pipe, .since_ms = stream_now_ms()};
        HASH_ADD(hh, n->strangers, pipe, sizeof pipe, s);
    } else {
        forget_stranger(n, find_stranger(n, pipe));
        n->connections--;
    }
    pthread_mutex_unlock(&n->lock);
}

static void sweep(evutil_socket_t fd, short what, void *argument) {
    (void)fd, (void)what;
    nng_server *n = argument;
    ARRAY(nng_pipe) stalled = {0};
    int64_t oldest_ms = stream_now_ms() - n->stall_ms;
    pthread_mutex_lock(&n->lock);
    for (stranger *s = n->strangers; s && s->since_ms <= oldest_ms; s = s->hh.next) {
        s->evicted = true;
        ARRAY_PUSH(stalled, s->pipe);
    }
    pthread_mutex_unlock(&n->lock);
    for (size_t i = 0; i < stalled.count; i++)
        nng_pipe_close(stalled.items[i]);
    free(stalled.items);
}

static void start_sweeping(void *argument) {
    nng_server *n = argument;
    n->sweeper = event_new(loop_base(), -1, EV_PERSIST, sweep, n);
    loop_arm(n->sweeper, n->stall_ms / 2 + 1);
}

static void stop_sweeping(void *argument) {
    event_free(((nng_server *)argument)->sweeper);
}

static int use_certificate(nng_listener listener, const char *pem) {
    nng_tls_config *config;
    int error = nng_tls_config_alloc(&config, NNG_TLS_MODE_SERVER);
    if (error)
        return error;
    error = nng_tls_config_own_cert(config, pem, pem, NULL);
    if (!error)
        error = nng_listener_set_ptr(listener, NNG_OPT_TLS_CONFIG, config);
    nng_tls_config_free(config);
    return error;
}

static void name_address(nng_server *n) {
    port_format(&n->address, n->address.tls ? "tls+tcp" : "tcp", n->server.url);
}

static int listen_on_url(nng_server *n) {
    nng_listener listener;
    // A request that is somewhat too large is read, so that it can be refused in words.
    int error = nng_socket_set_size(n->socket, NNG_OPT_RECVMAXSZ, 2 * limits.batch_bytes);
    if (!error)
        error = nng_listener_create(&listener, n->socket, n->server.url);
    if (!error && n->address.tls)
        error = use_certificate(listener, n->pem.ptr);
    if (!error && n->address.host[0])
        error = nng_listener_set_bool(listener, NNG_OPT_TCP_KEEPALIVE, true);
    if (!error)
        error = nng_listener_start(listener, 0);
    int number;
    if (!error && n->address.host[0] && n->address.number == 0 &&
        nng_listener_get_int(listener, NNG_OPT_TCP_BOUND_PORT, &number) == 0) {
        n->address.number = (unsigned)number;
        name_address(n);
    }
    return error;
}

static bool open_socket(nng_server *n, fault *f) {
    int error = nng_rep0_open(&n->socket);
    if (!error) {
        nng_pipe_notify(n->socket, NNG_PIPE_EV_ADD_PRE, on_pipe, n);
        nng_pipe_notify(n->socket, NNG_PIPE_EV_REM_POST, on_pipe, n);
        error = listen_on_url(n);
    }
    if (error)
        return fault_set(f, error == NNG_EADDRINUSE ? FAULT_CONFLICT : FAULT_SYSTEM,
                         "cannot listen on %s: %s", n->server.url, nng_strerror(error));
    pthread_mutex_lock(&n->lock);
    n->stopped = n->receiving = false;
    pthread_mutex_unlock(&n->lock);
    receive_next(n);
    return true;
}

static void stop(server *self) {
    nng_server *n = (nng_server *)self;
    pthread_mutex_lock(&n->lock);
    n->stopped = true;
    pthread_mutex_unlock(&n->lock);
}

static void nothing(void *unused) {
    (void)unused;
}

static void close_socket(nng_server *n) {
    stop(&n->server);
    pthread_mutex_lock(&n->lock);
    while (n->busy)
        pthread_cond_wait(&n->quiet, &n->lock);
    int64_t linger_ms = n->replied_ms + LINGER_MS - stream_now_ms();
    pthread_mutex_unlock(&n->lock);
    if (linger_ms > 0 && n->connections)
        clock_sleep_ns(linger_ms * NS_PER_MS);
    loop_call(nothing, NULL); // the last send_reply has returned
    for (exchange *e = n->made; e; e = e->next_made)
        nng_aio_stop(e->aio);
    for (exchange *e = n->made, *next; e; e = next) {
        next = e->next_made;
        nng_ctx_close(e->context);
        nng_aio_free(e->aio);
        free(e);
    }
    n->made = n->idle = NULL;
    nng_close(n->socket);
}

// NNG cannot change a listener's certificate, so a new one takes a new socket. Every request is
// answered first, and REQ clients connect again by themselves.
static void refresh(server *self) {
    nng_server *n = (nng_server *)self;
    if (!n->address.tls || n->stopped)
        return;
    buffer before = n->pem;
    n->pem = (buffer){0};
    tls_export(&n->pem);
    fault f;
    if (!bytes_equal(buffer_bytes(&before), buffer_bytes(&n->pem))) {
        close_socket(n);
        if (!open_socket(n, &f)) {
            log_error("the NNG port keeps its old certificate: %s", f.text);
            close_socket(n);
            n->pem.len = 0;
            buffer_append(&n->pem, buffer_bytes(&before));
            if (!open_socket(n, &f))
                log_error("the NNG port is closed: %s", f.text);
        }
    }
    buffer_free(&before);
}

static void close_server(server *self) {
    nng_server *n = (nng_server *)self;
    loop_call(stop_sweeping, n);
    close_socket(n);
    nng_request_free(&n->request);
    buffer_free(&n->pem);
    pthread_cond_destroy(&n->quiet);
    pthread_mutex_destroy(&n->lock);
    free(n);
    loop_release();
}

static bool choose_url(nng_server *n, const char *url, fault *f) {
    if (bytes_start_with(bytes_of(url), BYTES(IPC_SCHEME)))
        return snprintf(n->server.url, PORT_URL_SIZE, "%s", url) < PORT_URL_SIZE ||
               fault_set(f, FAULT_INVALID, "the IPC path is too long");
    // In particular not ws://, which any web page could connect to.
    if (!port_parse(url, "tcp", "tls+tcp", &n->address, f) || !port_admit(&n->address, false, f))
        return false;
    name_address(n);
    if (n->address.tls)
        tls_export(&n->pem);
    return true;
}

server *nng_server_open(broker *b, const server_options *options, fault *f) {
    if (!loop_hold(f))
        return NULL;
    nng_server *n = NEW(nng_server);
    *n = (nng_server){.server = {.stop = stop, .close = close_server, .refresh = refresh},
                      .broker = b,
                      .cap = port_connection_cap(options->max_connections),
                      .stall_ms = options->stall_ms,
                      .lock = PTHREAD_MUTEX_INITIALIZER,
                      .quiet = PTHREAD_COND_INITIALIZER};
    loop_call(start_sweeping, n);
    if (choose_url(n, options->url, f) && open_socket(n, f))
        return &n->server;
    close_server(&n->server);
    return NULL;
}
