#include "net/port.h"

#include "access/access.h"
#include "base/descriptors.h"
#include "base/log.h"
#include "base/memory.h"
#include "net/loop.h"
#include "net/stranger.h"
#include "net/tls.h"

#include <arpa/inet.h>
#include <errno.h>
#include <event2/listener.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

// STOMP, NNG, HTTP and webhooks, each of which may have an equal part of the shared descriptors.
#define PORT_KINDS 4
// A port has this many connections even while other ports and handlers' calls have all the rest.
#define ASSURED_CONNECTIONS 8
#define BACK_OFF_MS 100

struct port {
    port_options options;
    char url[PORT_URL_SIZE];
    port_address address;
    int fd;
    size_t connections, cap;
    struct evconnlistener *listener; // NULL once stopped
    struct event *retry;
};

static void format_url(const port_address *address, const char *scheme, char url[PORT_URL_SIZE]) {
    if (address->ipc) {
        snprintf(url, PORT_URL_SIZE, "ipc://%s", address->host);
        return;
    }
    bool v6 = strchr(address->host, ':') != NULL;
    snprintf(url, PORT_URL_SIZE, "%s://%s%s%s:%u", scheme, v6 ? "[" : "", address->host,
             v6 ? "]" : "", address->number);
}

// Beyond loopback the host needs users, unless `anonymous`, and TLS needs a certificate. The
// address's host becomes the numeric one to bind.
static bool admit(port_address *address, bool anonymous, fault *f) {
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

// `wanted`, or less if descriptors would run out first.
static size_t connection_cap(size_t wanted) {
    size_t part = descriptors_shared() / PORT_KINDS;
    return wanted < part ? wanted : part;
}

static bool has_room(const port *p) {
    return p->connections < p->cap &&
           (p->connections < ASSURED_CONNECTIONS || descriptors_spare() > 0);
}

static bool has_backlog(const port *p) {
    return poll(&(struct pollfd){p->fd, POLLIN, 0}, 1, 0) > 0;
}

static void resume(evutil_socket_t fd, short what, void *argument) {
    (void)fd, (void)what;
    port *p = argument;
    if (!p->listener)
        return;
    if (has_room(p))
        evconnlistener_enable(p->listener);
    else if (!has_backlog(p) || !stranger_evict_from(p))
        loop_arm(p->retry, BACK_OFF_MS);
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
    descriptors_count_connections(1);
    if (++p->connections == p->cap)
        log_warn("%s has reached its limit of %zu connections, so more must wait", p->url, p->cap);
    if (!has_room(p)) {
        evconnlistener_disable(listener);
        loop_arm(p->retry, 0);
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

static int cannot_listen(const char *url, fault *f) {
    fault_set(f, errno == EADDRINUSE ? FAULT_CONFLICT : FAULT_SYSTEM, "cannot listen on %s: %s",
              url, strerror(errno));
    return -1;
}

static int listen_on_tcp(const port_options *options, port_address *address, fault *f) {
    struct addrinfo *where =
        admit(address, options->anonymous, f) ? port_resolve(address, f) : NULL;
    if (!where)
        return -1;
    int fd = listen_on(where, &address->number);
    if (fd < 0)
        cannot_listen(options->url, f);
    freeaddrinfo(where);
    return fd;
}

// A host that was killed leaves its socket behind. Any other kind of file refuses connections too.
static void remove_stale_socket(const char *path, const struct addrinfo *where) {
    struct stat found;
    if (lstat(path, &found) != 0 || !S_ISSOCK(found.st_mode))
        return;
    int probe = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (probe < 0)
        return;
    if (connect(probe, where->ai_addr, where->ai_addrlen) != 0 && errno == ECONNREFUSED)
        unlink(path);
    close(probe);
}

static int listen_on_ipc(const port_options *options, port_address *address, fault *f) {
    struct sockaddr_un path;
    struct addrinfo where = port_locate_ipc(address, &path);
    remove_stale_socket(address->host, &where);
    int fd = listen_on(&where, &address->number);
    return fd < 0 ? cannot_listen(options->url, f) : fd;
}

port *port_open(const port_options *options, fault *f) {
    port_address address;
    if (options->ipc ? !port_parse_with_ipc(options->url, &address, f)
                     : !port_parse(options->url, options->scheme, options->tls_scheme, &address, f))
        return NULL;
    int fd = (address.ipc ? listen_on_ipc : listen_on_tcp)(options, &address, f);
    if (fd < 0)
        return NULL;
    port *p = NEW(port);
    *p = (port){.options = *options,
                .address = address,
                .fd = fd,
                .cap = connection_cap(options->max_connections)};
    format_url(&address, address.tls ? options->tls_scheme : options->scheme, p->url);
    return p;
}

void port_start(port *p) {
    p->retry = evtimer_new(loop_base(), resume, p);
    p->listener = evconnlistener_new(loop_base(), accepted, p,
                                     LEV_OPT_CLOSE_ON_FREE | LEV_OPT_CLOSE_ON_EXEC, 0, p->fd);
    evconnlistener_set_error_cb(p->listener, back_off);
}

const char *port_url(const port *p) {
    return p->url;
}

bool port_uses_tls(const port *p) {
    return p->address.tls;
}

bool port_uses_ipc(const port *p) {
    return p->address.ipc;
}

void port_forget(port *p) {
    bool was_full = !has_room(p);
    descriptors_count_connections(-1);
    p->connections--;
    if (was_full)
        resume(-1, 0, p);
}

void port_stop(port *p) {
    if (!p->listener)
        return;
    if (p->address.ipc)
        unlink(p->address.host);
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
