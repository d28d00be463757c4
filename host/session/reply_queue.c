#include "session/reply_queue.h"

#include "base/memory.h"
#include "broker/delivery/consumer.h"
#include "net/loop.h"
#include "session/client.h"

#include <stdio.h>

struct reply_queue {
    broker *broker;
    consumer *consumer;
    loop_task look;
    struct event *timer;
    reply_handler *handler;
    void *user;
    char name[64];
};

static void look(loop_task *task) {
    reply_queue *q = CONTAINER_OF(task, reply_queue, look);
    delivery *taken = consumer_take(q->consumer);
    if (!taken)
        return;
    q->handler(q->user, taken->message);
    settlement done = {taken, {.outcome = OUTCOME_ACKNOWLEDGED}};
    fault never;
    broker_submit(q->broker, &(submission){.settlements = &done, .settlement_count = 1}, &never);
    reply_queue_close(q);
}

static void ready(void *user) {
    loop_post(&((reply_queue *)user)->look);
}

static void time_out(evutil_socket_t socket, short events, void *user) {
    (void)socket, (void)events;
    reply_queue *q = user;
    q->handler(q->user, NULL);
    reply_queue_close(q);
}

reply_queue *reply_queue_open(broker *b, const char *label, fault *f) {
    reply_queue *q = NEW(reply_queue);
    *q = (reply_queue){.broker = b, .look.run = look};
    char secret[CLIENT_SECRET_SIZE];
    client_make_secret(secret);
    snprintf(q->name, sizeof q->name, TEMPORARY_PREFIX "%s-%s", label, secret);
    consumer_options options = {.name = label,
                                .destination = q->name,
                                .remote = true,
                                .retry = RETRY_DEFAULTS,
                                .ready = ready,
                                .user = q};
    q->consumer = consumer_attach(b, &options, f);
    if (q->consumer)
        return q;
    free(q);
    return NULL;
}

bytes reply_queue_name(const reply_queue *q) {
    return bytes_of(q->name);
}

void reply_queue_await(reply_queue *q, int64_t timeout_ms, reply_handler *handler, void *user) {
    q->handler = handler;
    q->user = user;
    q->timer = evtimer_new(loop_base(), time_out, q);
    loop_arm(q->timer, timeout_ms);
    loop_post(&q->look);
}

void reply_queue_close(reply_queue *q) {
    if (!q)
        return;
    consumer_detach(q->consumer);
    loop_cancel(&q->look);
    if (q->timer)
        event_free(q->timer);
    free(q);
}
