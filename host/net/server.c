#include "net/server.h"

#include "base/lock.h"
#include "base/memory.h"

#include <semaphore.h>
#include <utlist.h>

// How long the host's exit waits for a peer to read its last replies, and then to hang up.
#define CLOSING_STALL_MS 1000
#define CLOSING_LINGER_MS 50

struct server {
    const server_protocol *protocol;
    void *context;
    server_options options;
    port *port;
    peer *peers;
    bool closing;
    sem_t emptied;
    server *next;
};

static ranked_lock lock = RANKED_LOCK(LOCK_SERVERS); // protects `servers`
static server *servers;

static void accept_peer(void *user, int socket) {
    server *s = user;
    peer *p = s->protocol->accept(s->context, s->port);
    peer_open(p, &s->protocol->handlers, s->port, socket, s->options.stall_ms);
    p->server = s;
    DL_APPEND(s->peers, p);
}

void server_forget(peer *p) {
    server *s = p->server;
    DL_DELETE(s->peers, p);
    port_forget(s->port);
    if (s->closing && !s->peers)
        sem_post(&s->emptied);
}

static port *open_port(server *s, fault *f) {
    port_options options = {.url = s->options.url,
                            .scheme = "tcp",
                            .tls_scheme = "tls+tcp",
                            .ipc = s->protocol->ipc,
                            .max_connections = s->options.max_connections,
                            .accept = accept_peer,
                            .user = s};
    return port_open(&options, f);
}

static void start_port(void *argument) {
    port_start(((server *)argument)->port);
}

server *server_open(const server_protocol *protocol, void *context, const server_options *options,
                    fault *f) {
    if (!loop_hold(f))
        return NULL;
    server *s = NEW(server);
    *s = (server){.protocol = protocol, .context = context, .options = *options};
    s->port = open_port(s, f);
    if (!s->port) {
        free(s);
        loop_release();
        return NULL;
    }
    loop_call(start_port, s);
    lock_take(&lock);
    LL_PREPEND(servers, s);
    lock_drop(&lock);
    return s;
}

const char *server_url(const server *s) {
    return port_url(s->port);
}

static void stop_peers(void *argument) {
    server *s = argument;
    port_stop(s->port);
    for (peer *p = s->peers; p; p = p->next)
        s->protocol->stop(p);
}

void server_stop(server *s) {
    loop_call(stop_peers, s);
}

static void end_peers(void *argument) {
    server *s = argument;
    stop_peers(s);
    s->closing = true;
    for (peer *p = s->peers; p; p = p->next) {
        p->stall_ms = CLOSING_STALL_MS;
        p->linger_ms = CLOSING_LINGER_MS;
        s->protocol->end(p);
        peer_update(p);
    }
    if (!s->peers)
        sem_post(&s->emptied);
}

static void close_port(void *argument) {
    port_close(((server *)argument)->port);
}

void server_close(server *s) {
    lock_take(&lock);
    LL_DELETE(servers, s);
    lock_drop(&lock);
    sem_init(&s->emptied, 0, 0);
    loop_call(end_peers, s);
    while (sem_wait(&s->emptied) != 0) {
    }
    loop_call(close_port, s);
    sem_destroy(&s->emptied);
    free(s);
    loop_release();
}

static void refresh_peers(void *argument) {
    server *s = argument;
    for (peer *p = s->peers; p; p = p->next)
        s->protocol->refresh(p);
}

void server_refresh_all(void) {
    lock_take(&lock);
    for (server *s = servers; s; s = s->next)
        if (s->protocol->refresh)
            loop_call(refresh_peers, s);
    lock_drop(&lock);
}
