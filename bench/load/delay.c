// Passes connections from one loopback port to another, and adds 1 ms to each round trip.
#include "base/clock.h"
#include "base/memory.h"
#include "modes.h"
#include "run.h"

#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <sys/prctl.h>
#include <unistd.h>
#include <utlist.h>

#define DELAY_NS NS_PER_MS
#define CHUNK_BYTES (64 << 10)

typedef struct chunk {
    struct chunk *prev, *next;
    int64_t due_ns;
    size_t size;
    char data[];
} chunk;

typedef struct {
    int client, server;
} pair;

static bool send_whole(int to, const char *data, size_t size) {
    return send(to, data, size, MSG_NOSIGNAL) == (ssize_t)size;
}

static void *pass_answers(void *argument) {
    const pair *p = argument;
    char data[CHUNK_BYTES];
    for (ssize_t size; (size = read(p->server, data, sizeof data)) > 0;)
        if (!send_whole(p->client, data, (size_t)size))
            break;
    shutdown(p->client, SHUT_RDWR);
    return NULL;
}

static void pass_requests_late(const pair *p) {
    char data[CHUNK_BYTES];
    chunk *held = NULL;
    struct pollfd input = {p->client, POLLIN, 0};
    while (input.fd >= 0 || held) {
        int64_t wait_ns = held ? held->due_ns - clock_monotonic_ns() : 0;
        if (held && wait_ns <= 0) {
            chunk *due = held;
            DL_DELETE(held, due);
            send_whole(p->server, due->data, due->size);
            free(due);
        } else if (ppoll(&input, 1, held ? &(struct timespec){0, wait_ns} : NULL, NULL) > 0) {
            ssize_t size = read(p->client, data, sizeof data);
            if (size <= 0) {
                input.fd = -1;
                continue;
            }
            chunk *c = memory_alloc(sizeof *c + (size_t)size);
            *c = (chunk){.due_ns = clock_monotonic_ns() + DELAY_NS, .size = (size_t)size};
            memcpy(c->data, data, c->size);
            DL_APPEND(held, c);
        }
    }
}

static int open_socket(int64_t port, __typeof__(connect) *attach) {
    struct sockaddr_in address = {AF_INET, htons((uint16_t)port), {htonl(INADDR_LOOPBACK)}, {0}};
    int fd = socket(AF_INET, SOCK_STREAM, 0), on = 1;
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    CHECK(attach(fd, (struct sockaddr *)&address, sizeof address) == 0, "port %d: %m", (int)port);
    return fd;
}

static void *serve(void *client) {
    pair p = {(int)(intptr_t)client, open_socket(options.target, connect)};
    pthread_t answers;
    CHECK(pthread_create(&answers, NULL, pass_answers, &p) == 0, "cannot start a thread");
    pass_requests_late(&p);
    shutdown(p.server, SHUT_RDWR);
    pthread_join(answers, NULL);
    close(p.client);
    close(p.server);
    return NULL;
}

void delay_proxy(void) {
    prctl(PR_SET_TIMERSLACK, 1);
    int port = open_socket(options.port, bind);
    CHECK(listen(port, SOMAXCONN) == 0, "cannot listen: %m");
    for (int client; (client = accept(port, NULL, NULL)) >= 0;) {
        pthread_t thread;
        CHECK(pthread_create(&thread, NULL, serve, (void *)(intptr_t)client) == 0,
              "cannot start a thread");
        pthread_detach(thread);
    }
}
