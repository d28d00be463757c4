#include "net/stream.h"

#include "net/tls.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <openssl/err.h>
#include <poll.h>
#include <unistd.h>

stream stream_accept(int socket, bool tls) {
    return (stream){.fd = socket, .accepts_tls = tls};
}

static ssize_t ended(fault *f, const char *why) {
    fault_set(f, FAULT_UNAVAILABLE, "%s", why);
    return -1;
}

static ssize_t plain_result(ssize_t moved, fault *f) {
    if (moved < 0)
        return errno == EAGAIN || errno == EINTR ? 0 : ended(f, strerror(errno));
    return moved ? moved : ended(f, "the connection was closed");
}

// Explains a TLS call that moved nothing.
static ssize_t tls_result(stream *s, int result, fault *f) {
    int error = SSL_get_error(s->tls, result);
    s->needs_write = error == SSL_ERROR_WANT_WRITE;
    if (error == SSL_ERROR_WANT_READ || error == SSL_ERROR_WANT_WRITE)
        return 0;
    if (error != SSL_ERROR_SSL)
        return ended(f, "the connection was closed");
    tls_fault(f, FAULT_INVALID, "TLS failed");
    return -1;
}

static ssize_t read_tls(stream *s, char *into, size_t room, fault *f) {
    if (!s->tls) {
        s->tls = tls_accepting();
        if (!s->tls || !SSL_set_fd(s->tls, s->fd))
            return ended(f, "there is no TLS session");
    }
    ERR_clear_error();
    size_t total = 0, got;
    for (; room - total >= STREAM_READ_MIN; total += got) {
        if (!SSL_read_ex(s->tls, into + total, room - total, &got)) {
            ssize_t result = tls_result(s, 0, f);
            if (result < 0 && total) // makes the socket readable, so the next read meets this end
                shutdown(s->fd, SHUT_RD);
            return total ? (ssize_t)total : result;
        }
    }
    return (ssize_t)total;
}

static ssize_t write_tls(stream *s, bytes data, fault *f) {
    if (!s->tls)
        return ended(f, "the TLS handshake has not begun");
    ERR_clear_error();
    size_t total = 0, put;
    for (; total < data.len; total += put) {
        if (!SSL_write_ex(s->tls, data.ptr + total, data.len - total, &put)) {
            ssize_t result = tls_result(s, 0, f);
            // Only an unfinished handshake wants to read here, and polling to write would spin.
            if (result == 0 && !s->needs_write)
                result = ended(f, "the TLS handshake is unfinished");
            s->needs_write = false;
            return total ? (ssize_t)total : result;
        }
    }
    return (ssize_t)total;
}

static void count_tls_bytes(stream *s, int64_t allocated_before) {
    int64_t held = (int64_t)s->tls_bytes + tls_allocated_bytes() - allocated_before;
    s->tls_bytes = held > 0 ? (size_t)held : 0;
}

ssize_t stream_read(stream *s, char *into, size_t room, fault *f) {
    if (!s->tls && !s->accepts_tls)
        return plain_result(recv(s->fd, into, room, 0), f);
    int64_t before = tls_allocated_bytes();
    ssize_t got = read_tls(s, into, room, f);
    count_tls_bytes(s, before);
    return got;
}

ssize_t stream_write(stream *s, bytes data, fault *f) {
    if (!s->tls && !s->accepts_tls)
        return plain_result(send(s->fd, data.ptr, data.len, MSG_NOSIGNAL), f);
    int64_t before = tls_allocated_bytes();
    ssize_t put = write_tls(s, data, f);
    count_tls_bytes(s, before);
    return put;
}

void stream_shut(stream *s) {
    if (s->tls && SSL_is_init_finished(s->tls))
        SSL_shutdown(s->tls);
    shutdown(s->fd, SHUT_WR);
}

void stream_close(stream *s) {
    SSL_free(s->tls);
    if (s->fd >= 0)
        close(s->fd);
    *s = (stream){.fd = -1};
}

bool stream_await(const stream *s, short events, int timeout_ms) {
    int ready;
    do
        ready = poll(&(struct pollfd){s->fd, events, 0}, 1, timeout_ms);
    while (ready < 0 && errno == EINTR);
    return ready > 0;
}

// Returns an error number.
static int connect_to(stream *s, const struct addrinfo *where, int timeout_ms) {
    s->fd = socket(where->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (s->fd < 0 ||
        (connect(s->fd, where->ai_addr, where->ai_addrlen) != 0 && errno != EINPROGRESS))
        return errno;
    int error = ETIMEDOUT, on = 1;
    if (stream_await(s, POLLOUT, timeout_ms))
        getsockopt(s->fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error});
    setsockopt(s->fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    return error;
}

static bool shake_hands(stream *s, const char *host, const char *ca_path, int timeout_ms,
                        fault *f) {
    s->tls = tls_connecting(host, ca_path, f);
    if (!s->tls)
        return false;
    SSL_set_fd(s->tls, s->fd);
    ERR_clear_error();
    for (int result; (result = SSL_do_handshake(s->tls)) != 1;) {
        long verdict = SSL_get_verify_result(s->tls);
        if (verdict != X509_V_OK)
            return fault_set(f, FAULT_DENIED, "the certificate of %s is not trusted: %s", host,
                             X509_verify_cert_error_string(verdict));
        if (tls_result(s, result, f) < 0)
            return false;
        if (!stream_await(s, s->needs_write ? POLLOUT : POLLIN, timeout_ms))
            return fault_set(f, FAULT_UNAVAILABLE, "the TLS handshake with %s timed out", host);
    }
    return true;
}

static bool dial_ipc(stream *s, const port_address *address, int timeout_ms, fault *f) {
    struct sockaddr_un path;
    struct addrinfo where = port_locate_ipc(address, &path);
    int error = connect_to(s, &where, timeout_ms);
    if (!error)
        return true;
    stream_close(s);
    return fault_set(f, FAULT_UNAVAILABLE, "cannot connect to %s: %s", address->host,
                     strerror(error));
}

bool stream_dial(stream *s, const port_address *address, const char *ca_path, int timeout_ms,
                 fault *f) {
    *s = (stream){.fd = -1};
    if (address->ipc)
        return dial_ipc(s, address, timeout_ms, f);
    struct addrinfo *found = port_resolve(address, f);
    if (!found)
        return false;
    int error = ENOENT;
    for (struct addrinfo *where = found; where && error; where = where->ai_next) {
        stream_close(s);
        error = connect_to(s, where, timeout_ms);
    }
    freeaddrinfo(found);
    if (error)
        fault_set(f, FAULT_UNAVAILABLE, "cannot connect to %s port %u: %s", address->host,
                  address->number, strerror(error));
    else if (!address->tls || shake_hands(s, address->host, ca_path, timeout_ms, f))
        return true;
    stream_close(s);
    return false;
}
