#include "channel.h"

#include "base/memory.h"
#include "run.h"

#include <arpa/inet.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/param.h>
#include <unistd.h>

#define CHUNK_BYTES 65536

static void secure(channel *c) {
    SSL_CTX *context = SSL_CTX_new(TLS_client_method());
    CHECK(SSL_CTX_load_verify_file(context, options.ca) == 1, "cannot load %s", options.ca);
    SSL_CTX_set_verify(context, SSL_VERIFY_PEER, NULL);
    c->tls = SSL_new(context);
    SSL_CTX_free(context);
    SSL_set_fd(c->tls, c->fd);
    CHECK(SSL_connect(c->tls) == 1, "the TLS handshake failed");
}

void channel_open(channel *c) {
    struct sockaddr_in address = {.sin_family = AF_INET,
                                  .sin_port = htons((uint16_t)options.port),
                                  .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    *c = (channel){.fd = socket(AF_INET, SOCK_STREAM, 0)};
    CHECK(c->fd >= 0 && connect(c->fd, (struct sockaddr *)&address, sizeof address) == 0,
          "connect: %s", strerror(errno));
    setsockopt(c->fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    if (options.ca)
        secure(c);
}

void channel_flush(channel *c) {
    for (bytes left = buffer_bytes(&c->out); left.len;) {
        ssize_t written =
            c->tls ? SSL_write(c->tls, left.ptr, (int)left.len) : write(c->fd, left.ptr, left.len);
        CHECK(written > 0, "write: %s", strerror(errno));
        left = bytes_after(left, (size_t)written);
    }
    c->out.len = 0;
}

void channel_fill(channel *c) {
    if (c->taken) {
        c->in.len -= c->taken;
        memmove(c->in.ptr, c->in.ptr + c->taken, c->in.len);
        c->taken = 0;
    }
    char *space = buffer_extend(&c->in, CHUNK_BYTES);
    ssize_t got = c->tls ? SSL_read(c->tls, space, CHUNK_BYTES) : read(c->fd, space, CHUNK_BYTES);
    CHECK(got > 0, "the host closed the connection");
    c->in.len -= CHUNK_BYTES - (size_t)got;
}

// Returns how many orders have been sent in all.
static int64_t top_up(channel *c, const protocol *p, int64_t sent) {
    int64_t most = options.window / options.connections / options.batch;
    for (; c->unanswered < most && sent < options.count; c->unanswered++) {
        int64_t count = MIN(options.batch, options.count - sent);
        p->request(&c->out, options.first + sent, count);
        sent += count;
        if (c->out.len >= CHUNK_BYTES)
            channel_flush(c);
    }
    channel_flush(c);
    return sent;
}

void channel_pump(const protocol *p) {
    size_t count = (size_t)options.connections;
    channel *channels = memory_zeroed(count * sizeof *channels);
    struct pollfd *polled = memory_zeroed(count * sizeof *polled);
    for (size_t i = 0; i < count; i++) {
        channel_open(&channels[i]);
        if (p->greet)
            p->greet(&channels[i]);
        polled[i] = (struct pollfd){.fd = channels[i].fd, .events = POLLIN};
    }
    run_start();
    int64_t sent = 0, awaited = howmany(options.count, options.batch);
    for (size_t i = 0; i < count; i++)
        sent = top_up(&channels[i], p, sent);
    while (awaited > 0) {
        if (count > 1)
            poll(polled, count, -1);
        for (size_t i = 0; i < count; i++) {
            channel *c = &channels[i];
            if (count > 1 && !polled[i].revents)
                continue;
            for (channel_fill(c); p->reply(c); awaited--)
                c->unanswered--;
            sent = top_up(c, p, sent);
        }
    }
    run_finish();
    free(polled);
    free(channels);
}
