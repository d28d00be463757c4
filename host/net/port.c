#include "net/port.h"

#include "base/decimal.h"
#include "base/log.h"
#include "base/memory.h"
#include "net/access.h"
#include "net/loop.h"
#include "net/tls.h"

#include <arpa/inet.h>
#include <errno.h>
#include <event2/listener.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <strings.h>
#include <sys/resource.h>
#include <unistd.h>

// What the database, listeners and adapters may need, however many peers connect.
#define RESERVED_DESCRIPTORS 256
// STOMP, NNG, HTTP and webhooks, each of which gets an equal share of the rest.
#define PORT_KINDS 4
#define BACK_OFF_MS 100

struct port {
    port_options options;
    char url[PORT_URL_SIZE];
    bool tls;
    size_t connections, cap;
    struct evconnlistener *listener; // NULL once stopped
    struct event *retry;
};

static bool skip_scheme(const char **url, const char *scheme) {
    size_t length = strlen(scheme);
    if (strncasecmp(*url, scheme, length) != 0 || strncmp(*url + length, "://", 3) != 0)
        return false;
    *url += length + 3;
    return true;
}

static bytes without_brackets(bytes host) {
    bool bracketed = host.len >= 2 && host.ptr[0] == '[' && host.ptr[host.len - 1] == ']';
    return bracketed ? (bytes){host.ptr + 1, host.len - 2} : host;
}

bool port_parse(const char *url, const char *scheme, const char *tls_scheme, port_address *out,
                fault *f) {
    const char *rest = url;
    *out = (port_address){.tls = skip_scheme(&rest, tls_scheme)};
    if (strchr(url, '@'))
        return fault_set(f, FAULT_INVALID, "a %s URL cannot carry credentials", scheme);

    const char *colon = out->tls || skip_scheme(&rest, scheme) ? strrchr(rest, ':') : NULL;
    bytes digits = colon ? bytes_of(colon + 1) : NO_BYTES;
    digits.len -= digits.len && digits.ptr[digits.len - 1] == '/';
    uint64_t number;
    if (!colon || !decimal_read_digits(digits, &number) || number > UINT16_MAX ||
        (size_t)(colon - rest) >= sizeof out->host)
        return fault_set(f, FAULT_INVALID, "'%s' is neither %s://HOST:PORT nor %s://HOST:PORT", url,
                         scheme, tls_scheme);
    bytes host = without_brackets((bytes){rest, (size_t)(colon - rest)});
    if (host.len == 0 || bytes_equal(host, BYTES("*")))
        host = BYTES("0.0.0.0");
    memcpy(out->host, host.ptr, host.len);
    out->number = (unsigned)number;
    return true;
}

void port_format(const port_address *address, const char *scheme, char url[PORT_URL_SIZE]) {
    bool v6 = strchr(address->host, ':') != NULL;
    snprintf(url, PORT_URL_SIZE, "%s://%s%s%s:%u", scheme, v6 ? "[" : "", address->host,
             v6 ? "]" : "", address->number);
}

bool port_is_loopback(bytes host) {
    char text[INET6_ADDRSTRLEN] = "";
    host = without_brackets(host);
    if (host.len == 0 || host.len >= sizeof text || memchr(host.ptr, '\0', host.len))
        return false;
    memcpy(text, host.ptr, host.len);
    struct in6_addr address;
    if (inet_pton(AF_INET, text, &address) == 1)
        return address.s6_addr[0] == IN_LOOPBACKNET;
    if (inet_pton(AF_INET6, text, &address) == 1)
        return IN6_IS_ADDR_LOOPBACK(&address) ||
               (IN6_IS_ADDR_V4MAPPED(&address) && address.s6_addr[12] == IN_LOOPBACKNET);
    return strcasecmp(text, "localhost") == 0;
}

struct addrinfo *port_resolve(const port_address *address, fault *f) {
    char service[8];
    snprintf(service, sizeof service, "%u", address->number);
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV}, *found = NULL;
    int error = getaddrinfo(address->host, service, &hints, &found);
    if (error)
        fault_set(f, FAULT_UNAVAILABLE, "cannot look up '%s': %s", address->host,
                  gai_strerror(error));
    return error ? NULL : found;
}

bool port_admit(port_address *address, bool anonymous, fault *f) {
    struct addrinfo *found = port_resolve(address, f), *chosen = found;
    if (!found)
        return false;
    // Most clients that are given a name with both kinds of address try only the IPv4 one.
    for (struct addrinfo *other = found; other && chosen->ai_family != AF_INET;
         other = other->ai_next)
        if (other->ai_family == AF_INET)
            chosen = other;
    getnameinfo(chosen->ai_addr, chosen->ai_addrlen, address->host, sizeof address->host, NULL, 0,
                NI_NUMERICHOST);
    freeaddrinfo(found);
    if (address->tls && !tls_loaded())
        return fault_set(f, FAULT_INVALID,
                         "TLS on port %u needs tls.certificate and tls.key in the configuration",
                         address->number);
    if (!anonymous && !port_is_loopback(bytes_of(address->host)) && !access_expose())
        return fault_set(f, FAULT_DENIED,
                         "refusing to listen on %s, which is beyond loopback, without credentials: "
                         "configure users or set MOONBEAN_TOKEN",
                         address->host);
    return true;
}

size_t port_connection_cap(size_t wanted) {
    struct rlimit limit;
    getrlimit(RLIMIT_NOFILE, &limit);
    size_t half = limit.rlim_cur / 2;
    size_t spare = half > RESERVED_DESCRIPTORS ? limit.rlim_cur - RESERVED_DESCRIPTORS : half;
    return wanted < spare / PORT_KINDS ? wanted : spare / PORT_KINDS;
}

static void resume(evutil_socket_t fd, short what, void *argument) {
    (void)fd, (void)what;
    port *p = argument;
    if (p->listener && p->connections < p->cap)
        evconnlistener_enable(p->listener);
}

static void back_off(struct evconnlistener *listener, void *argument) {
    port *p = argument;
    log_warn("cannot accept a connection on %s: %s", p->url, strerror(errno));
    evconnlistener_disable(listener);
    loop_arm(p->retry, BACK_OFF_MS);
}

static void accepted(struct evconnlistener *listener, evutil_socket_t socket, struct sockaddr *peer,
                     int peer_len, void *argument) {
    (void)peer, (void)peer_len;
    port *p = argument;
    if (++p->connections == p->cap) {
        log_warn("%s has reached its limit of %zu connections, so more must wait", p->url, p->cap);
        evconnlistener_disable(listener);
    }
    p->options.accept(p->options.user, socket);
}

// Accepted sockets inherit its options. Returns -1 with errno set.
static int listen_on(const struct addrinfo *where, unsigned *number) {
    int fd = socket(where->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0), on = 1;
    if (fd < 0)
        return -1;
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    setsockopt(fd, SOL_SOCKET, SO_KEEPALIVE, &on, sizeof on);
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    struct sockaddr_in6 bound = {0}; // the port is in the same place in both families
    socklen_t bound_len = sizeof bound;
    if (bind(fd, where->ai_addr, where->ai_addrlen) != 0 || listen(fd, SOMAXCONN) != 0 ||
        getsockname(fd, (struct sockaddr *)&bound, &bound_len) != 0) {
        int error = errno;
        close(fd);
        errno = error;
        return -1;
    }
    *number = ntohs(bound.sin6_port);
    return fd;
}

port *port_open(const port_options *options, fault *f) {
    port_address address;
    if (!port_parse(options->url, options->scheme, options->tls_scheme, &address, f) ||
        !port_admit(&address, options->anonymous, f))
        return NULL;
    struct addrinfo *where = port_resolve(&address, f);
    if (!where)
        return NULL;
    int fd = listen_on(where, &address.number), error = errno;
    freeaddrinfo(where);
    if (fd < 0) {
        fault_set(f, error == EADDRINUSE ? FAULT_CONFLICT : FAULT_SYSTEM, "cannot listen on %s: %s",
                  options->url, strerror(error));
        return NULL;
    }
    port *p = NEW(port);
    *p = (port){.options = *options,
                .tls = address.tls,
                .cap = port_connection_cap(options->max_connections),
                .retry = evtimer_new(loop_base(), resume, p)};
    port_format(&address, address.tls ? options->tls_scheme : options->scheme, p->url);
    p->listener = evconnlistener_new(loop_base(), accepted, p,
                                     LEV_OPT_CLOSE_ON_FREE | LEV_OPT_CLOSE_ON_EXEC, 0, fd);
    evconnlistener_set_error_cb(p->listener, back_off);
    return p;
}

const char *port_url(const port *p) {
    return p->url;
}

bool port_uses_tls(const port *p) {
    return p->tls;
}

void port_forget(port *p) {
    if (p->connections-- == p->cap)
        resume(-1, 0, p);
}

void port_stop(port *p) {
    if (p->listener)
        evconnlistener_free(p->listener);
    p->listener = NULL;
}

void port_close(port *p) {
    if (!p)
        return;
    port_stop(p);
    event_free(p->retry);
    free(p);
}
