// ActiveMQ, Artemis, RabbitMQ and other STOMP brokers. A message's lease is the connection itself.
#include "adapters/outbound.h"
#include "adapters/stomp/stomp_dialect.h"
#include "base/clock.h"

#include <inttypes.h>
#include <xxhash.h>

#define TIMEOUT_MS 5000
#define FAREWELL_MS 1000
#define MOST_FRAMES_AT_ONCE 512
#define MOST_SUBSCRIPTIONS 64
// An inbound receipt is one of these, then the frame's `ack` header.
#define BY_ACK 'A'
#define BY_NACK 'N'

typedef struct {
    stomp_session shared; // first, so that a pointer to it is a pointer to this
    size_t subscriptions;
    size_t nacks_owed;
    uint64_t last_serial; // these two are of the latest send
    size_t last_size;
    stomp_address reply_to;
    buffer receipt, identity;
} session;

// Waits for as long as frames keep coming. A wake must not cut it short.
static void await_last_receipt(stomp_session *s) {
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
    session *own = self;
    stomp_session *s = self;
    if (s->dialect->close)
        s->dialect->close(s);
    // The receipt shows that the acknowledgements before it were read.
    frame_writer w = stomp_client_begin(s->client, BYTES("DISCONNECT"));
    frame_put(w, BYTES("receipt"), BYTES("end"));
    frame_end(w);
    await_last_receipt(s);
    stomp_client_close(s->client);
    stomp_address_free(&s->address);
    stomp_address_free(&own->reply_to);
    buffer_free(&s->scratch);
    buffer_free(&s->body);
    buffer_free(&own->receipt);
    buffer_free(&own->identity);
    free(s->state);
    free(own);
}

bytes stomp_session_durable_name(stomp_session *s, bool marked) {
    if (!link_text(s->link, "topic") || link_text(s->link, "transient"))
        return NO_BYTES;
    s->scratch.len = 0;
    buffer_append(&s->scratch, bytes_of(link_text(s->link, "subscription")));
    if (marked)
        buffer_printf(&s->scratch, ".%s", inbound_mark(s->link->in) + strlen(INBOUND_MARK_PREFIX));
    return buffer_bytes(&s->scratch);
}

bool stomp_session_doubts(const stomp_session *s, const frame *fr) {
    return !fr->body.len && !frame_get(fr, BYTES("content-length")).ptr &&
           !link_text(s->link, "acceptEmpty");
}

static void subscribe(session *own) {
    stomp_session *s = &own->shared;
    frame_writer w = stomp_client_begin(s->client, BYTES("SUBSCRIBE"));
    frame_put_number(w, BYTES("id"), ++own->subscriptions);
    frame_put(w, BYTES("destination"), buffer_bytes(&s->address.text));
    frame_put(w, BYTES("ack"), BYTES("client-individual"));
    frame_put(w, BYTES("receipt"), BYTES("subscribed"));
    s->dialect->subscribe(s, w);
    frame_end(w);
}

stomp_client *stomp_session_dial(const adapter_link *l, fault *f) {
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
    return stomp_client_open(&options, f);
}

frame_status stomp_session_await(stomp_session *s, stomp_client *client, frame *out, fault *f) {
    frame_status status = FRAME_PARTIAL;
    for (int64_t give_up_ns = clock_monotonic_ns() + TIMEOUT_MS * NS_PER_MS;
         status == FRAME_PARTIAL && clock_monotonic_ns() < give_up_ns;) {
        link_rearm(s->link);
        status = stomp_client_next(client, INBOUND_TICK_MS, out, f);
    }
    link_wake(s->link); // in place of any wake that was cleared
    if (status == FRAME_PARTIAL)
        fault_set(f, FAULT_UNAVAILABLE, "the broker has not answered in %d ms", TIMEOUT_MS);
    return status == FRAME_READY ? status : FRAME_BAD;
}

static bool prepare_subscription(stomp_session *s, fault *f) {
    const link_options *options = &s->link->options;
    if (!stomp_address_set(&s->address, s->dialect, bytes_of(options->destination), true, f))
        return false;
    if (options->selector && !s->dialect->selects && !link_text(s->link, "topic"))
        return fault_set(f, FAULT_INVALID,
                         "this broker has no selectors, and skipping a message of %s would take it "
                         "from other consumers: subscribe to a topic or an exchange, or drop the "
                         "selector",
                         options->destination);
    return !s->dialect->check_subscription || s->dialect->check_subscription(s, f);
}

static void *open_session(adapter_link *l, fault *f) {
    stomp_client *client = stomp_session_dial(l, f);
    if (!client)
        return NULL;
    session *own = NEW(session);
    own->shared = (stomp_session){
        .link = l,
        .client = client,
        .dialect = stomp_dialect_choose(link_text(l, "broker"), stomp_client_server(client)),
        .prefetch = (size_t)link_number(l, "prefetch"),
        .opened_ns = clock_monotonic_ns(),
    };
    if (own->shared.dialect->nuls_in_text)
        stomp_client_allow_nuls(client);
    if (!l->in) {
        link_report(l, NULL);
    } else if (prepare_subscription(&own->shared, f)) {
        subscribe(own);
    } else {
        close_session(own);
        return NULL;
    }
    return own;
}

static void acknowledge(void *self, bytes receipt) {
    session *own = self;
    bool refused = receipt.ptr[0] == BY_NACK;
    own->nacks_owed -= refused;
    frame_writer w = stomp_client_begin(own->shared.client, refused ? BYTES("NACK") : BYTES("ACK"));
    frame_put(w, BYTES("id"), bytes_after(receipt, 1));
    frame_end(w);
}

// The time and the body tell a message from another whose id was used again.
static bytes identify(session *own, const frame *fr, const arrival *a) {
    const stomp_dialect *d = own->shared.dialect;
    bytes id = d->identify ? d->identify(fr) : a->producer_id;
    if (!id.len)
        return NO_BYTES;
    own->identity.len = 0;
    buffer_append(&own->identity, frame_get(fr, BYTES("timestamp")));
    buffer_put(&own->identity, ' ');
    buffer_append(&own->identity, id);
    buffer_printf(&own->identity, " %" PRIx64, (uint64_t)XXH3_64bits(a->body.ptr, a->body.len));
    return buffer_bytes(&own->identity);
}

static arrival describe(session *own, const frame *fr) {
    const stomp_dialect *d = own->shared.dialect;
    arrival a = {
        .body = fr->body,
        .redelivered = bytes_equal(frame_get(fr, BYTES("redelivered")), BYTES("true")),
        .selected = d->selects,
    };
    bytes id = d->producer_id_header ? frame_get(fr, bytes_of(d->producer_id_header)) : NO_BYTES;
    a.producer_id = id.len ? id : NO_BYTES;
    uint64_t timestamp;
    if (frame_number(frame_get(fr, BYTES("timestamp")), &timestamp) && timestamp < INT64_MAX / 1000)
        a.timestamp_ms = (int64_t)timestamp * (d->timestamps_in_seconds ? 1000 : 1);
    return a;
}

static void pass_headers(const stomp_session *s, const frame *fr) {
    static const char *const envelope[] = {
        "ack",         "content-length", "destination", "message-id",   "persistent",
        "redelivered", "subscription",   "timestamp",   "_AMQ_DUPL_ID", NULL};
    const char *group_header = s->dialect->group_header;
    for (size_t i = 0; i < fr->header_count; i++) {
        bytes name = fr->headers[i].name;
        if (group_header && bytes_equal(name, bytes_of(group_header)))
            name = HEADER_TEXT(FIELD_GROUP_ID);
        if (!stomp_listed(envelope, name) && !stomp_listed(s->dialect->envelope, name))
            inbound_header(s->link->in, name, fr->headers[i].value);
    }
}

static bool take_message(session *own, const frame *fr, fault *f) {
    stomp_session *s = &own->shared;
    bytes ack = frame_get(fr, BYTES("ack")), destination = frame_get(fr, BYTES("destination"));
    if (!ack.ptr)
        return fault_set(f, FAULT_INVALID, "a message has no ack header: STOMP 1.2 is needed");
    if (!destination.ptr)
        destination = bytes_of(s->link->options.destination);
    arrival a = describe(own, fr);
    stomp_reading reading =
        s->dialect->read ? s->dialect->read(s, fr, &a, &destination) : READ_DELIVER;
    if (reading == READ_LATER)
        return true;
    a.identity = identify(own, fr, &a);
    // Only this subscription is owed what its pattern was widened to.
    bool unwanted =
        s->address.pattern.len &&
        !destination_matches(buffer_bytes(&s->address.pattern), destination_name(destination));
    bool refused = reading == READ_REFUSE && !unwanted;
    own->nacks_owed += refused;
    own->receipt.len = 0;
    buffer_put(&own->receipt, refused ? BY_NACK : BY_ACK);
    buffer_append(&own->receipt, ack);
    a.receipt = buffer_bytes(&own->receipt);
    if (unwanted) {
        s->link->counters.received++;
        s->link->counters.skipped++;
        acknowledge(own, a.receipt);
        return true;
    }
    inbound_begin(s->link->in, destination, NO_BYTES);
    pass_headers(s, fr);
    inbound_deliver(s->link->in, &a);
    return true;
}

static bool read_receipt(const frame *fr, uint64_t *serial) {
    return frame_number(frame_get(fr, BYTES("receipt-id")), serial);
}

// STOMP cannot say that a refusal is for good. Moonbean adds a code, and the others have their
// words.
static bool is_hopeless(const stomp_dialect *d, const frame *fr, const fault *f) {
    if (frame_get(fr, BYTES("code")).ptr || f->code == FAULT_TOO_LARGE)
        return f->code == FAULT_INVALID || f->code == FAULT_TOO_LARGE || f->code == FAULT_NOT_FOUND;
    for (const char *const *words = d->hopeless; words && *words; words++)
        if (strstr(f->text, *words))
            return true;
    return false;
}

// An error that names no send can be pinned on one only if it is alone, as a session's first is.
static void take_failure(const session *own, const frame *fr, const fault *f) {
    const stomp_dialect *d = own->shared.dialect;
    outbound *out = own->shared.link->out;
    uint64_t serial = own->last_serial;
    bool said_why = bytes_equal(fr->command, BYTES("ERROR"));
    if (!out || !((said_why && read_receipt(fr, &serial)) || outbound_alone(out)))
        return;
    if (is_hopeless(d, fr, f))
        outbound_reject(out, serial, f->text);
    else if (!said_why && d->usual_frame_limit && own->last_size > d->usual_frame_limit)
        outbound_reject(out, serial,
                        "the broker hung up at it, as it does past its max_frame_size");
}

static bool take_frames(session *own, int timeout_ms, fault *f) {
    stomp_session *s = &own->shared;
    if (!stomp_client_flush(s->client, f)) {
        // A broker may refuse a large message, and hang up, before all of it is written.
        take_failure(own, &(frame){0}, f);
        return false;
    }
    for (int count = 0; count < MOST_FRAMES_AT_ONCE; count++) {
        frame fr = {0};
        uint64_t serial;
        frame_status status = stomp_client_next(s->client, count ? 0 : timeout_ms, &fr, f);
        if (status == FRAME_BAD)
            take_failure(own, &fr, f);
        if (status != FRAME_READY)
            return status == FRAME_PARTIAL;
        s->answered = true;
        link_report(s->link, NULL);
        if (s->link->in && bytes_equal(fr.command, BYTES("MESSAGE")) && !take_message(own, &fr, f))
            return false;
        if (s->link->out && bytes_equal(fr.command, BYTES("RECEIPT")) && read_receipt(&fr, &serial))
            outbound_confirm(s->link->out, serial);
    }
    return true;
}

static bool pump(void *self, const demand *d, int timeout_ms, fault *f) {
    session *own = self;
    stomp_session *s = self;
    if (s->leave_ns && !own->nacks_owed && clock_monotonic_ns() >= s->leave_ns)
        return fault_set(f, FAULT_UNAVAILABLE, "%s", s->leave_reason);
    // A subscription's prefetch is fixed, so when retries have used it up a queue gets another.
    if (d && d->room && !link_text(s->link, "topic") && !link_text(s->link, "strict") &&
        own->subscriptions < MOST_SUBSCRIPTIONS && d->set_aside >= own->subscriptions * s->prefetch)
        subscribe(own);
    s->failed = !take_frames(own, s->leave_ns ? INBOUND_TICK_MS : timeout_ms, f);
    return !s->failed;
}

bool stomp_session_settle(stomp_session *s, fault *f) {
    int64_t give_up_ns = clock_monotonic_ns() + TIMEOUT_MS * NS_PER_MS;
    while (!outbound_alone(s->link->out)) {
        if (clock_monotonic_ns() > give_up_ns)
            return fault_set(f, FAULT_UNAVAILABLE, "the broker has not confirmed a send in %d ms",
                             TIMEOUT_MS);
        link_rearm(s->link);
        if (!take_frames((session *)s, INBOUND_TICK_MS, f))
            return false;
    }
    link_wake(s->link); // in place of any wake that was cleared
    return true;
}

// What a broker can't spell may still mean something to the message's reader, unless it is strict.
static bool translate_reply_to(session *own, bytes *reply_to, fault *f) {
    const stomp_dialect *d = own->shared.dialect;
    if (!reply_to->ptr || !d->any_words)
        return true;
    if (stomp_address_set(&own->reply_to, d, *reply_to, false, f)) {
        if (d->reply_to)
            d->reply_to(&own->reply_to, *reply_to);
        *reply_to = buffer_bytes(&own->reply_to.text);
        return true;
    }
    return !d->strict_reply_to || bytes_start_with(*reply_to, BYTES(TEMPORARY_PREFIX)) ||
           fault_set(f, FAULT_INVALID, "replyTo '%.*s' is no destination of %s",
                     BYTES_QUOTE(*reply_to), d->signature);
}

static bool send_message(void *self, const departure *d, fault *f) {
    session *own = self;
    stomp_session *s = self;
    const stomp_dialect *dialect = s->dialect;
    fault why;
    bytes reply_to = message_field(d->message, FIELD_REPLY_TO);
    if (!stomp_address_set(&s->address, dialect, d->destination, false, &why) ||
        !translate_reply_to(own, &reply_to, &why)) {
        outbound_reject(s->link->out, d->serial, why.text);
        return true;
    }
    if (dialect->prepare_send && !dialect->prepare_send(s, f))
        return false;
    own->last_serial = d->serial;
    frame_writer w = stomp_client_begin(s->client, BYTES("SEND"));
    size_t start = w.out->len;
    frame_put(w, BYTES("destination"), buffer_bytes(&s->address.text));
    frame_put_number(w, BYTES("receipt"), d->serial);
    frame_put(w, HEADER_TEXT(FIELD_REPLY_TO), reply_to);
    frame_put(w, bytes_of(dialect->dedup_header), d->dedup_id);
    if (dialect->send)
        dialect->send(s, w, d);
    if (!stomp_listed(dialect->steering, HEADER_TEXT(FIELD_DEDUP_ID)))
        frame_put(w, HEADER_TEXT(FIELD_DEDUP_ID), d->dedup_id);
    for (header_cursor h = departure_headers(d); header_next(&h);)
        if (!bytes_equal(h.name, HEADER_TEXT(FIELD_REPLY_TO)) &&
            !stomp_listed(dialect->steering, h.name))
            frame_put(w, h.name, h.text);
    frame_end_with(w, message_body(d->message));
    own->last_size = w.out->len - start;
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
