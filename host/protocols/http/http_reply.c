#include "protocols/http/http_reply.h"

#include "broker/delivery/consumer.h"
#include "net/loop.h"

#include <event2/http.h>
#include <inttypes.h>
#include <stdio.h>

struct http_reply {
    broker *broker;
    consumer *consumer;
    http_request *request;
    loop_task look;
    struct event *timer;
    int64_t timeout_ms;
    char queue[64];
};

static void append_encoded(buffer *out, bytes text) {
    char *encoded = evhttp_uriencode(text.ptr, (ev_ssize_t)text.len, 0);
    if (!encoded)
        abort();
    buffer_append(out, bytes_of(encoded));
    free(encoded);
}

static void append_parameter(buffer *out, bytes name, bytes text) {
    if (!text.ptr)
        return;
    buffer_put(out, '&');
    append_encoded(out, name);
    buffer_put(out, '=');
    append_encoded(out, text);
}

// They go as a query would carry them, so no name or value can disturb the response.
static void append_headers(buffer *out, const message *m) {
    char id[MESSAGE_ID_SIZE], scratch[VALUE_TEXT_SIZE];
    buffer_append(out, BYTES("Moonbean-Headers: message-id="));
    append_encoded(out, message_id_text(m, id));
    append_parameter(out, BYTES("correlation-id"), message_field(m, FIELD_CORRELATION_ID));
    append_parameter(out, BYTES("type"), message_field(m, FIELD_TYPE));
    bytes name;
    value v;
    for (size_t cursor = 0; message_next_property(m, &cursor, &name, &v);)
        append_parameter(out, name, value_text(v, scratch));
    buffer_append(out, BYTES("\r\nContent-Security-Policy: sandbox\r\n"));
}

static bytes content_type_of(const message *m) {
    bytes type = message_field(m, FIELD_CONTENT_TYPE);
    bool printable = type.len > 0;
    for (size_t i = 0; i < type.len; i++)
        printable = printable && type.ptr[i] >= ' ' && type.ptr[i] <= '~';
    return printable ? type : BYTES("application/octet-stream");
}

static void look(loop_task *task) {
    http_reply *w = CONTAINER_OF(task, http_reply, look);
    delivery *taken = consumer_take(w->consumer);
    if (!taken)
        return;
    const message *m = taken->message;
    buffer headers = {0};
    append_headers(&headers, m);
    http_respond(w->request, &(http_response){HTTP_STATUS_OK, content_type_of(m),
                                              buffer_bytes(&headers), message_body(m)});
    buffer_free(&headers);
    settlement done = {taken, {.outcome = OUTCOME_ACKNOWLEDGED}};
    fault never;
    broker_submit(w->broker, &(submission){.settlements = &done, .settlement_count = 1}, &never);
    http_reply_close(w);
}

static void ready(void *user) {
    loop_post(&((http_reply *)user)->look);
}

static void time_out(evutil_socket_t socket, short events, void *user) {
    (void)socket, (void)events;
    http_reply *w = user;
    char text[128];
    snprintf(text, sizeof text, "the message was sent, but no reply came within %" PRId64 " ms",
             w->timeout_ms);
    http_refuse(w->request, HTTP_STATUS_GATEWAY_TIMEOUT, "timeout", text, NO_BYTES);
    http_reply_close(w);
}

static void abandon(http_request *r) {
    http_reply_close(r->user);
    http_refuse(r, HTTP_STATUS_GATEWAY_TIMEOUT, "timeout",
                "the message was sent, but the connection is closing before its reply came",
                NO_BYTES);
}

http_reply *http_reply_open(broker *b, int64_t timeout_ms, fault *f) {
    http_reply *w = NEW(http_reply);
    *w = (http_reply){.broker = b, .look.run = look, .timeout_ms = timeout_ms};
    // Any user may send to a temporary queue, so its name must not be guessable.
    uint64_t secret[2];
    arc4random_buf(secret, sizeof secret);
    snprintf(w->queue, sizeof w->queue, "/temp-queue/http-%016" PRIx64 "%016" PRIx64, secret[0],
             secret[1]);
    consumer_options options = {.name = "http",
                                .destination = w->queue,
                                .remote = true,
                                .retry = RETRY_DEFAULTS,
                                .ready = ready,
                                .user = w};
    w->consumer = consumer_attach(b, &options, f);
    if (w->consumer)
        return w;
    free(w);
    return NULL;
}

bytes http_reply_queue(const http_reply *w) {
    return bytes_of(w->queue);
}

void http_reply_await(http_reply *w, http_request *r) {
    w->request = r;
    w->timer = evtimer_new(loop_base(), time_out, w);
    loop_arm(w->timer, w->timeout_ms);
    r->user = w;
    loop_post(&w->look);
    http_on_abandon(r, abandon);
}

void http_reply_close(http_reply *w) {
    if (!w)
        return;
    consumer_detach(w->consumer);
    loop_cancel(&w->look);
    if (w->timer)
        event_free(w->timer);
    free(w);
}
