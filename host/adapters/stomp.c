// ActiveMQ, Artemis, RabbitMQ and other STOMP brokers. A message's lease is the connection itself.
#include "adapters/inbound.h"
#include "adapters/outbound.h"
#include "base/clock.h"
#include "net/stomp_client.h"

#include <inttypes.h>
#include <xxhash.h>

#define TIMEOUT_MS 5000
#define FAREWELL_MS 1000
#define MOST_FRAMES_AT_ONCE 512
#define MOST_SUBSCRIPTIONS 64

typedef struct {
    adapter_link *link;
    stomp_client *client;
    bool rabbit, moonbean;
    bool selects; // the broker applies selectors, where others would ignore them
    size_t prefetch, subscriptions;
    buffer scratch;
} session;

// Waits for as long as frames keep coming. A wake must not cut it short.
static void await_last_receipt(session *s) {
    frame reply;
    fault ignored;
    int64_t heard_ns = clock_monotonic_ns();
    for (int64_t left_ms = FAREWELL_MS; left_ms > 0;
         left_ms = FAREWELL_MS - (clock_monotonic_ns() - heard_ns) / NS_PER_MS) {
        link_rearm(s->link);
        frame_status status = stomp_client_next(s->client, (int)left_ms, &reply, &ignored);
        if (status == FRAME_PARTIAL)
            continue;
        if (status == FRAME_BAD ||
            bytes_equal(frame_get(&reply, BYTES("receipt-id")), BYTES("end")))
            return;
        heard_ns = clock_monotonic_ns();
    }
}

static void close_session(void *self) {
    session *s = self;
    // The receipt shows that the acknowledgements before it were read.
    frame_writer w = stomp_client_begin(s->client, BYTES("DISCONNECT"));
    frame_put(w, BYTES("receipt"), BYTES("end"));
    frame_end(w);
    await_last_receipt(s);
    stomp_client_close(s->client);
    buffer_free(&s->scratch);
    free(s);
}

static void put_durability(session *s, frame_writer w) {
    bytes name = bytes_of(link_text(s->link, "subscription"));
    if (!s->rabbit) {
        frame_put(w, BYTES("activemq.subscriptionName"), name);
        frame_put(w, BYTES("durable-subscription-name"), name);
        return;
    }
    // Listeners that select differently must not share a queue.
    s->scratch.len = 0;
    buffer_append(&s->scratch, name);
    if (s->link->options.selector)
        buffer_printf(&s->scratch, ".%s", inbound_mark(s->link->in) + strlen(INBOUND_MARK_PREFIX));
    frame_put(w, BYTES("x-queue-name"), buffer_bytes(&s->scratch));
    frame_put(w, BYTES("durable"), BYTES("true"));
    frame_put(w, BYTES("auto-delete"), BYTES("false"));
}

static void subscribe(session *s) {
    const adapter_link *l = s->link;
    frame_writer w = stomp_client_begin(s->client, BYTES("SUBSCRIBE"));
    frame_put_number(w, BYTES("id"), ++s->subscriptions);
    frame_put(w, BYTES("destination"), bytes_of(l->options.destination));
    frame_put(w, BYTES("ack"), BYTES("client-individual"));
    frame_put_number(w, BYTES("prefetch-count"), s->prefetch);
    frame_put_number(w, BYTES("activemq.prefetchSize"), s->prefetch);
    if (s->selects)
        frame_put(w, BYTES("selector"), bytes_of(l->options.selector));
    if (link_text(l, "topic") && !link_text(l, "transient"))
        put_durability(s, w);
    frame_put(w, BYTES("receipt"), BYTES("subscribed"));
    frame_end(w);
}

static void *open_session(adapter_link *l, fault *f) {
    stomp_client_options options = {
        .url = link_text(l, "url"),
        .ca_path = link_text(l, "tls.ca"),
        .login = link_text(l, "user"),
        .passcode = link_text(l, "password"),
        .client_id = link_text(l, "clientId"),
        .virtual_host = link_text(l, "virtualHost"),
        .timeout_ms = TIMEOUT_MS,
        .heart_beat_ms = (int)(link_number(l, "lease") / 3),
        .wake_fd = l->wake_fd,
        .trusting = true, // a message past a limit is dead-lettered
    };
    stomp_client *client = stomp_client_open(&options, f);
    if (!client)
        return NULL;
    session *s = NEW(session);
    const char *server = stomp_client_server(client);
    s->link = l;
    s->client = client;
    s->rabbit = strcasestr(server, "RabbitMQ") != NULL;
    s->moonbean = strcasestr(server, "moonbean") != NULL;
    s->selects = strcasestr(server, "ActiveMQ") || s->moonbean;
    s->prefetch = (size_t)link_number(l, "prefetch");
    if (l->options.selector && !s->selects && !link_text(l, "topic")) {
        fault_set(f, FAULT_INVALID,
                  "this broker has no selectors, and skipping a message of %s would take it from "
                  "other consumers: subscribe to a topic or an exchange, or drop the selector",
                  l->options.destination);
        close_session(s);
        return NULL;
    }
    if (l->in)
        subscribe(s);
    else
        link_report(l, NULL);
    return s;
}

static void acknowledge(void *self, bytes receipt) {
    session *s = self;
    frame_writer w = stomp_client_begin(s->client, BYTES("ACK"));
    frame_put(w, BYTES("id"), receipt);
    frame_end(w);
}

// The headers that describe a delivery, and are no part of the message.
static bool is_envelope(bytes name) {
    static const char *const names[] = {"ack",          "content-length", "destination",
                                        "message-id",   "persistent",     "redelivered",
                                        "subscription", "timestamp",      "_AMQ_DUPL_ID"};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (bytes_equal(name, bytes_of(names[i])))
            return true;
    return false;
}

// RabbitMQ's message-id names the delivery; only a producer can name the message. The time and the
// body tell it from another whose id was used again.
static bytes identify(session *s, const frame *fr) {
    bytes id = frame_get(fr, s->rabbit ? BYTES("amqp-message-id") : BYTES("message-id"));
    if (!id.len)
        return NO_BYTES;
    s->scratch.len = 0;
    buffer_append(&s->scratch, frame_get(fr, BYTES("timestamp")));
    buffer_put(&s->scratch, ' ');
    buffer_append(&s->scratch, id);
    buffer_printf(&s->scratch, " %" PRIx64, (uint64_t)XXH3_64bits(fr->body.ptr, fr->body.len));
    return buffer_bytes(&s->scratch);
}

static bool take_message(session *s, const frame *fr, fault *f) {
    arrival a = {
        .body = fr->body,
        .receipt = frame_get(fr, BYTES("ack")),
        .identity = identify(s, fr),
        .redelivered = bytes_equal(frame_get(fr, BYTES("redelivered")), BYTES("true")),
        .selected = s->selects,
    };
    if (!a.receipt.ptr)
        return fault_set(f, FAULT_INVALID, "a message has no ack header: STOMP 1.2 is needed");
    uint64_t timestamp;
    if (frame_number(frame_get(fr, BYTES("timestamp")), &timestamp) && timestamp < INT64_MAX / 1000)
        a.timestamp_ms = (int64_t)timestamp * (s->rabbit ? 1000 : 1);
    bytes destination = frame_get(fr, BYTES("destination"));
    inbound *in = s->link->in;
    inbound_begin(in, destination.ptr ? destination : bytes_of(s->link->options.destination),
                  NO_BYTES);
    for (size_t i = 0; i < fr->header_count; i++)
        if (!is_envelope(fr->headers[i].name))
            inbound_header(in, fr->headers[i].name, fr->headers[i].value);
    inbound_deliver(in, &a);
    return true;
}

static bool read_receipt(const frame *fr, uint64_t *serial) {
    return frame_number(frame_get(fr, BYTES("receipt-id")), serial);
}

// STOMP cannot say that a refusal is for good. Moonbean adds a code, and ActiveMQ has its words for
// a temporary queue that is gone.
static bool is_hopeless(const frame *fr, const fault *f) {
    if (!bytes_equal(fr->command, BYTES("ERROR")))
        return false;
    if (frame_get(fr, BYTES("code")).ptr)
        return f->code == FAULT_INVALID || f->code == FAULT_TOO_LARGE || f->code == FAULT_NOT_FOUND;
    return strstr(f->text, "deleted Destination") || strstr(f->text, "temp-queue://");
}

static bool pump(void *self, const demand *d, int timeout_ms, fault *f) {
    session *s = self;
    // A subscription's prefetch is fixed, so when retries have used it up a queue gets another.
    if (d && d->room && !link_text(s->link, "topic") && !link_text(s->link, "strict") &&
        s->subscriptions < MOST_SUBSCRIPTIONS && d->set_aside >= s->subscriptions * s->prefetch)
        subscribe(s);
    if (!stomp_client_flush(s->client, f))
        return false;
    for (int count = 0; count < MOST_FRAMES_AT_ONCE; count++) {
        frame fr = {0};
        uint64_t serial;
        frame_status status = stomp_client_next(s->client, count ? 0 : timeout_ms, &fr, f);
        if (status == FRAME_BAD && !d && is_hopeless(&fr, f) && read_receipt(&fr, &serial))
            outbound_reject(s->link->out, serial, f->text);
        if (status != FRAME_READY)
            return status == FRAME_PARTIAL;
        link_report(s->link, NULL);
        if (d && bytes_equal(fr.command, BYTES("MESSAGE")) && !take_message(s, &fr, f))
            return false;
        if (!d && read_receipt(&fr, &serial))
            outbound_confirm(s->link->out, serial);
    }
    return true;
}

// RabbitMQ ends the connection over any other.
static bool is_rabbit_destination(bytes destination) {
    static const char *const prefixes[] = {"/queue/", "/topic/", "/exchange/", "/amq/queue/",
                                           "/reply-queue/"};
    for (size_t i = 0; i < COUNT_OF(prefixes); i++)
        if (bytes_start_with(destination, bytes_of(prefixes[i])))
            return true;
    return false;
}

// A property with such a name would delay the message, or make it expire.
static bool would_steer(const session *s, bytes name) {
    return s->moonbean && (bytes_equal(name, BYTES("ttl")) || bytes_equal(name, BYTES("delay")));
}

static bool send_message(void *self, const departure *d, fault *f) {
    (void)f;
    session *s = self;
    s->scratch.len = 0;
    if (!bytes_start_with(d->destination, BYTES("/")))
        buffer_append(&s->scratch, BYTES("/queue/"));
    buffer_append(&s->scratch, d->destination);
    if (!d->name.len || (s->rabbit && !is_rabbit_destination(buffer_bytes(&s->scratch)))) {
        outbound_reject(s->link->out, d->serial, "the broker has no such kind of destination");
        return true;
    }
    frame_writer w = stomp_client_begin(s->client, BYTES("SEND"));
    frame_put(w, BYTES("destination"), buffer_bytes(&s->scratch));
    frame_put_number(w, BYTES("receipt"), d->serial);
    frame_put(w, s->rabbit ? BYTES("amqp-message-id") : BYTES("_AMQ_DUPL_ID"), d->dedup_id);
    for (size_t i = 0; i < d->header_count; i++)
        if (!would_steer(s, d->headers[i].name))
            frame_put(w, d->headers[i].name, d->headers[i].value);
    frame_end_with(w, message_body(d->message));
    return true;
}

const driver stomp_driver = {
    .name = "stomp",
    .reports = true,
    .open = open_session,
    .close = close_session,
    .pump = pump,
    .acknowledge = acknowledge,
    .send = send_message,
};
