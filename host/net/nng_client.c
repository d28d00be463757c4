#include "net/nng_client.h"

#include "net/stream.h"

#include <arpa/inet.h>
#include <inttypes.h>
#include <nng/nng.h>
#include <nng/protocol/reqrep0/req.h>
#include <nng/supplemental/tls/tls.h>
#include <openssl/x509v3.h>
#include <stdatomic.h>
#include <sys/random.h>

#define BATCH_BYTES ((size_t)512 << 10)
#define RECONNECT_MS 50
// A restart of the host ends a connection once. So many ends mean that it will not read a request.
#define DROPS_MAX 5

typedef struct {
    buffer frames;
    ARRAY(size_t) ends; // of each frame
} request_batch;

struct nng_client {
    nng_socket socket;
    nng_aio *aio; // receives replies
    char *url, *token;
    int timeout_ms;
    char id[40]; // starts with the time, as the host stores ordered ids fastest
    uint64_t requests, confirmed;
    buffer headers;
    request_batch filling, flying;
    _Atomic unsigned drops; // since the last request was made
    frame_parser parser;
    fault failure;
};

static bool unreachable(nng_client *c, int error) {
    if (error == NNG_EPEERAUTH || error == NNG_ECRYPTO)
        return fault_set(
            &c->failure, FAULT_DENIED,
            "TLS failed with %s: its certificate is not trusted, or does not have that DNS name",
            c->url);
    return fault_set(&c->failure, FAULT_UNAVAILABLE, "cannot reach the host at %s: %s", c->url,
                     error == NNG_EPROTO ? "that is not its NNG port" : nng_strerror(error));
}

// Requests the frames of `flying` from `first` to just before `end`.
static bool request(nng_client *c, size_t first, size_t end) {
    char id[sizeof c->id + 16];
    snprintf(id, sizeof id, "%s-%010" PRIx64, c->id, ++c->requests);
    buffer connect = {0};
    frame_writer w = frame_begin(&connect, STOMP_1_2, BYTES("CONNECT"));
    frame_put(w, BYTES("passcode"), bytes_of(c->token));
    frame_put(w, BYTES("dedup-id"), bytes_of(id));
    frame_end(w);
    size_t start = first ? c->flying.ends.items[first - 1] : 0;
    size_t length = c->flying.ends.items[end - 1] - start;
    nng_msg *text;
    int error = nng_msg_alloc(&text, connect.len + length);
    if (!error) {
        memcpy(mempcpy(nng_msg_body(text), connect.ptr, connect.len), c->flying.frames.ptr + start,
               length);
        c->drops = 0;
        error = nng_sendmsg(c->socket, text, 0);
        if (error)
            nng_msg_free(text);
    }
    buffer_free(&connect);
    return !error || unreachable(c, error);
}

typedef enum { REPLY_CONFIRMED, REPLY_REFUSED, REPLY_MISSING } reply_kind;

static reply_kind await_reply(nng_client *c) {
    nng_recv_aio(c->socket, c->aio);
    nng_aio_wait(c->aio);
    if (nng_aio_result(c->aio) != 0) {
        if (c->drops >= DROPS_MAX)
            fault_set(&c->failure, FAULT_TOO_LARGE,
                      "the host at %s hangs up on this request, which is far beyond its limits",
                      c->url);
        else
            fault_set(&c->failure, FAULT_UNAVAILABLE,
                      "the host at %s has not answered in %d ms, and may or may not have the "
                      "unconfirmed messages",
                      c->url, c->timeout_ms);
        return REPLY_MISSING;
    }
    nng_msg *text = nng_aio_get_msg(c->aio);
    bytes input = {nng_msg_body(text), nng_msg_len(text)};
    frame reply;
    bool framed = frame_parse(&c->parser, &input, true, &reply, &c->failure) == FRAME_READY;
    reply_kind kind = REPLY_MISSING;
    if (framed && bytes_equal(reply.command, BYTES("RECEIPT"))) {
        kind = REPLY_CONFIRMED;
    } else if (framed && bytes_equal(reply.command, BYTES("ERROR"))) {
        kind = REPLY_REFUSED;
        frame_read_error(&reply, &c->failure);
    } else {
        fault_set(&c->failure, FAULT_INVALID, "%s is not a Moonbean host", c->url);
    }
    nng_msg_free(text);
    return kind;
}

// Waits for the batch in flight. A refused request has no effect, so halving it finds the culprit,
// or else a size that the host has room for.
static bool land(nng_client *c) {
    size_t count = c->flying.ends.count;
    for (size_t first = 0, span = count; first < count;) {
        reply_kind kind = await_reply(c);
        if (kind == REPLY_MISSING || (kind == REPLY_REFUSED && span == 1))
            return false;
        c->failure.code = FAULT_NONE;
        if (kind == REPLY_CONFIRMED) {
            c->confirmed += span;
            first += span;
            span = span < count - first ? span : count - first;
        } else {
            span /= 2;
        }
        if (first < count && !request(c, first, first + span))
            return false;
    }
    c->flying.frames.len = c->flying.ends.count = 0;
    return true;
}

static bool launch(nng_client *c) {
    if (!land(c))
        return false;
    request_batch emptied = c->flying;
    c->flying = c->filling;
    c->filling = emptied;
    return c->flying.ends.count == 0 || request(c, 0, c->flying.ends.count);
}

static bool report(const nng_client *c, fault *f) {
    if (c->failure.code)
        *f = c->failure;
    return !c->failure.code;
}

frame_writer nng_client_headers(nng_client *c) {
    c->headers.len = 0;
    return frame_begin(&c->headers, STOMP_1_2, BYTES("SEND"));
}

bool nng_client_send(nng_client *c, bytes body, fault *f) {
    buffer *frames = &c->filling.frames;
    if (!c->failure.code && frames->len && frames->len + body.len > BATCH_BYTES)
        launch(c);
    if (!c->failure.code) {
        buffer_append(frames, buffer_bytes(&c->headers));
        frame_end_with((frame_writer){frames, STOMP_1_2}, body);
        ARRAY_PUSH(c->filling.ends, frames->len);
    }
    return report(c, f);
}

bool nng_client_flush(nng_client *c, fault *f) {
    if (!c->failure.code && launch(c))
        land(c);
    return report(c, f);
}

uint64_t nng_client_confirmed(const nng_client *c) {
    return c->confirmed;
}

// Left alone, REQ would resend until the time is up.
static void on_drop(nng_pipe pipe, nng_pipe_ev event, void *argument) {
    (void)pipe, (void)event;
    nng_client *c = argument;
    if (++c->drops >= DROPS_MAX)
        nng_aio_cancel(c->aio);
}

// NNG's TLS engine matches only DNS names. For an IP address, OpenSSL verifies the certificate on a
// connection of its own, and NNG then requires that certificate's name.
static bool name_server(nng_client *c, nng_dialer dialer, const char *ca_path) {
    port_address address;
    struct in6_addr numeric;
    stream probe;
    if (!port_parse(c->url, "tcp", "tls+tcp", &address, &c->failure))
        return false;
    if (!inet_pton(AF_INET, address.host, &numeric) && !inet_pton(AF_INET6, address.host, &numeric))
        return true;
    if (!stream_dial(&probe, &address, ca_path, c->timeout_ms, &c->failure))
        return false;
    GENERAL_NAMES *names =
        X509_get_ext_d2i(SSL_get0_peer_certificate(probe.tls), NID_subject_alt_name, NULL, NULL);
    for (int i = sk_GENERAL_NAME_num(names) - 1; i >= 0; i--) {
        const GENERAL_NAME *name = sk_GENERAL_NAME_value(names, i);
        if (name->type == GEN_DNS)
            nng_dialer_set_string(dialer, NNG_OPT_TLS_SERVER_NAME,
                                  (const char *)ASN1_STRING_get0_data(name->d.dNSName));
    }
    GENERAL_NAMES_free(names);
    stream_close(&probe);
    return true;
}

static int trust(nng_dialer dialer, const char *ca_path) {
    if (!ca_path)
        ca_path = getenv(X509_get_default_cert_file_env());
    int error = nng_dialer_set_string(dialer, NNG_OPT_TLS_CA_FILE,
                                      ca_path ? ca_path : X509_get_default_cert_file());
    return error ? error
                 : nng_dialer_set_int(dialer, NNG_OPT_TLS_AUTH_MODE, NNG_TLS_AUTH_MODE_REQUIRED);
}

static bool dial(nng_client *c, const char *ca_path) {
    nng_dialer dialer;
    int error = nng_req0_open(&c->socket);
    if (!error)
        error = nng_aio_alloc(&c->aio, NULL, NULL);
    if (!error) {
        nng_aio_set_timeout(c->aio, c->timeout_ms);
        nng_socket_set_ms(c->socket, NNG_OPT_SENDTIMEO, c->timeout_ms);
        nng_socket_set_ms(c->socket, NNG_OPT_RECONNMINT, RECONNECT_MS);
        nng_socket_set_ms(c->socket, NNG_OPT_RECONNMAXT, RECONNECT_MS);
        nng_pipe_notify(c->socket, NNG_PIPE_EV_REM_POST, on_drop, c);
        error = nng_dialer_create(&dialer, c->socket, c->url);
    }
    if (!error && bytes_start_with(bytes_of(c->url), BYTES("tls+"))) {
        error = trust(dialer, ca_path);
        if (error)
            return fault_set(&c->failure, FAULT_INVALID,
                             "cannot use '%s' as PEM certificate authorities: %s",
                             ca_path ? ca_path : "the system's file", nng_strerror(error));
        if (!name_server(c, dialer, ca_path))
            return false;
    }
    if (!error)
        error = nng_dialer_start(dialer, 0);
    return !error || unreachable(c, error);
}

nng_client *nng_client_open(const nng_client_options *options, fault *f) {
    nng_client *c = NEW(nng_client);
    c->url = memory_text(bytes_of(options->url));
    c->token = memory_text(bytes_of(options->token));
    c->timeout_ms = options->timeout_ms;
    uint64_t unique;
    if (getrandom(&unique, sizeof unique, 0) != sizeof unique)
        abort();
    snprintf(c->id, sizeof c->id, "%012" PRIx64 "-%016" PRIx64, (uint64_t)clock_wall_ms(), unique);
    nng_client_headers(c);
    if (dial(c, options->ca_path))
        return c;
    report(c, f);
    nng_client_close(c);
    return NULL;
}

static void free_batch(request_batch *b) {
    buffer_free(&b->frames);
    free(b->ends.items);
}

void nng_client_close(nng_client *c) {
    if (!c)
        return;
    nng_close(c->socket);
    nng_aio_free(c->aio);
    free_batch(&c->filling);
    free_batch(&c->flying);
    buffer_free(&c->headers);
    frame_parser_free(&c->parser);
    free(c->url);
    free(c->token);
    free(c);
}
