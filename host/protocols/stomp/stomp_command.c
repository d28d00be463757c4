#include "protocols/stomp/stomp_command.h"

#include <inttypes.h>
#include <strings.h>

#define HEART_BEAT_MIN_MS 100
#define PREFETCH_DEFAULT 100
#define PREFETCH_MAX 65535

static bool offers(bytes list, const char *version) {
    for (size_t start = 0, end; start < list.len; start = end + 1) {
        while (start < list.len && list.ptr[start] == ' ')
            start++;
        for (end = start; end < list.len && list.ptr[end] != ',' && list.ptr[end] != ' ';)
            end++;
        if (bytes_equal((bytes){list.ptr + start, end - start}, bytes_of(version)))
            return true;
    }
    return false;
}

static bool is_word(bytes text, const char *word) {
    return text.len == strlen(word) && strncasecmp(text.ptr, word, text.len) == 0;
}

// Reads a header that is true or false, in any letter case. `*out` stays as it is if there is none.
static bool read_flag(const frame *fr, const char *name, bool *out, fault *f) {
    bytes text = frame_get(fr, bytes_of(name));
    if (!text.ptr)
        return true;
    *out = is_word(text, "true");
    return *out || is_word(text, "false") ||
           fault_set(f, FAULT_INVALID, "%s: expected true or false, got '%.*s'", name,
                     BYTES_QUOTE(text));
}

// The first of two synonymous headers that the frame has.
static bytes either(const frame *fr, const char *name, const char *synonym) {
    bytes text = frame_get(fr, bytes_of(name));
    return text.ptr ? text : frame_get(fr, bytes_of(synonym));
}

static bytes transaction_of(const frame *fr) {
    return frame_get(fr, BYTES("transaction"));
}

static void write_receipt(const stomp_connection *c, const frame *fr, buffer *out) {
    bytes receipt = frame_get(fr, BYTES("receipt"));
    if (receipt.ptr)
        frame_write_receipt(out, c->parser.version, receipt);
}

static bool add_receipt(const stomp_connection *c, const frame *fr) {
    write_receipt(c, fr, session_replies(c->session));
    return true;
}

static int64_t beat_interval_ms(uint64_t asked_ms) {
    return asked_ms && asked_ms < HEART_BEAT_MIN_MS ? HEART_BEAT_MIN_MS : (int64_t)asked_ms;
}

static bool run_connect(stomp_connection *c, const frame *fr, fault *f) {
    static const char *const versions[] = {
        [STOMP_1_2] = "1.2", [STOMP_1_1] = "1.1", [STOMP_1_0] = "1.0"};
    if (!frame_connects(fr->command))
        return fault_set(f, FAULT_INVALID, "the first frame must be CONNECT");
    bytes offered = frame_get(fr, BYTES("accept-version"));
    frame_version version = offered.len ? STOMP_1_2 : STOMP_1_0;
    while (offered.len && !offers(offered, versions[version]))
        if (version++ == STOMP_1_0)
            return fault_set(f, FAULT_INVALID, "accept-version: expected 1.0, 1.1 or 1.2");
    c->parser.version = version;
    uint64_t sends_ms, wants_ms;
    if (!frame_heart_beats(fr, &sends_ms, &wants_ms))
        return fault_set(f, FAULT_INVALID, "heart-beat: expected two numbers, as in 10000,10000");
    c->session =
        session_open(c->broker, &c->peer, &stomp_connection_protocol,
                     frame_get(fr, BYTES("passcode")), frame_get(fr, BYTES("client-id")), f);
    if (!c->session)
        return false;
    if (c->stopped)
        session_stop(c->session);
    // Both margins allow for delays on the way.
    c->peer.beat_ms = beat_interval_ms(wants_ms) / 4 * 3;
    c->peer.silence_ms = beat_interval_ms(sends_ms) * 2;

    frame_writer w = frame_begin(session_replies(c->session), version, BYTES("CONNECTED"));
    frame_put(w, BYTES("version"), bytes_of(versions[version]));
    frame_put(w, BYTES("server"), BYTES("moonbean/" MOONBEAN_VERSION));
    frame_put(w, BYTES("session"), bytes_of(session_id(c->session)));
    buffer_printf(w.out, "heart-beat:%" PRId64 ",%" PRId64 "\n", beat_interval_ms(wants_ms),
                  beat_interval_ms(sends_ms));
    frame_end(w);
    session_flush(c->session);
    return add_receipt(c, fr);
}

static bool run_send(stomp_connection *c, const frame *fr, fault *f) {
    static draft d;
    draft_begin(&d);
    if (!session_address(c->session, &d, frame_get(fr, BYTES("destination")),
                         frame_get(fr, BYTES("reply-to")), f) ||
        !frame_fill_draft(fr, &d, f))
        return false;
    message *m = draft_finish(&d, fr->body, f);
    return m && session_send(c->session, m, transaction_of(fr), f) && add_receipt(c, fr);
}

static bool read_flow(const frame *fr, subscription_request *request, fault *f) {
    bytes mode = frame_get(fr, BYTES("ack"));
    if (!mode.ptr || bytes_equal(mode, BYTES("auto")))
        request->mode = ACK_WHEN_WRITTEN;
    else if (bytes_equal(mode, BYTES("client")))
        request->mode = ACK_CUMULATIVE;
    else if (bytes_equal(mode, BYTES("client-individual")))
        request->mode = ACK_INDIVIDUAL;
    else
        return fault_set(f, FAULT_INVALID,
                         "ack: expected auto, client or client-individual, got '%.*s'",
                         BYTES_QUOTE(mode));
    bytes text = either(fr, "prefetch-count", "activemq.prefetchSize");
    uint64_t prefetch = PREFETCH_DEFAULT;
    if (text.ptr && !frame_number(text, &prefetch))
        return fault_set(f, FAULT_INVALID, "prefetch-count: expected a whole number, got '%.*s'",
                         BYTES_QUOTE(text));
    request->credit = prefetch && prefetch < PREFETCH_MAX ? (int64_t)prefetch : PREFETCH_MAX;
    return true;
}

static bytes durable_name(const frame *fr) {
    return either(fr, "durable-subscription-name", "activemq.subscriptionName");
}

static bool run_subscribe(stomp_connection *c, const frame *fr, fault *f) {
    bytes durable = durable_name(fr);
    subscription_request request = {.id = either(fr, "id", "destination"),
                                    .destination = frame_get(fr, BYTES("destination")),
                                    .selector = frame_get(fr, BYTES("selector")),
                                    .name = durable.len ? durable
                                                        : frame_get(fr, BYTES("subscription-name")),
                                    .durable = durable.len > 0};
    if (!request.destination.ptr)
        return fault_set(f, FAULT_INVALID, "SUBSCRIBE needs a destination header");
    return read_flow(fr, &request, f) && read_flag(fr, "shared", &request.shared, f) &&
           session_subscribe(c->session, &request, f) && add_receipt(c, fr);
}

// STOMP 1.0 may name the subscription by its destination.
static bool run_unsubscribe(stomp_connection *c, const frame *fr, fault *f) {
    bytes id = frame_get(fr, BYTES("id"));
    bytes destination = id.ptr ? NO_BYTES : frame_get(fr, BYTES("destination"));
    return session_unsubscribe(c->session, id.ptr ? id : destination, destination, durable_name(fr),
                               f) &&
           add_receipt(c, fr);
}

// STOMP 1.2 names a delivery by its `ack` header, and earlier versions by the message's id.
static held_delivery *find_delivery(const session *s, const frame *fr, fault *f) {
    bytes subscription_id;
    uint64_t number;
    held_delivery *h = NULL;
    if (stomp_connection_read_ack(frame_get(fr, BYTES("id")), &subscription_id, &number))
        h = session_find_number(s, subscription_id, number);
    if (h)
        return h;
    bytes id = either(fr, "message-id", "id");
    h = id.ptr ? session_find_message(s, frame_get(fr, BYTES("subscription")), id) : NULL;
    if (!h)
        fault_set(f, FAULT_NOT_FOUND, "%.*s: '%.*s' names no message that awaits one",
                  BYTES_QUOTE(fr->command), BYTES_QUOTE(id));
    return h;
}

static bool acknowledge(stomp_connection *c, const frame *fr, outcome result, fault *f) {
    held_delivery *h = find_delivery(c->session, fr, f);
    return h && session_acknowledge(c->session, h, result, transaction_of(fr), f) &&
           add_receipt(c, fr);
}

static bool run_ack(stomp_connection *c, const frame *fr, fault *f) {
    return acknowledge(c, fr, OUTCOME_ACKNOWLEDGED, f);
}

// RabbitMQ's clients say requeue:false for a message that should not come again.
static bool run_nack(stomp_connection *c, const frame *fr, fault *f) {
    bool requeues = true;
    return read_flag(fr, "requeue", &requeues, f) &&
           acknowledge(c, fr, requeues ? OUTCOME_FAILED : OUTCOME_REJECTED, f);
}

static bool run_begin(stomp_connection *c, const frame *fr, fault *f) {
    if (!transaction_of(fr).ptr)
        return fault_set(f, FAULT_INVALID, "BEGIN needs a transaction header");
    return session_begin(c->session, transaction_of(fr), f) && add_receipt(c, fr);
}

static bool run_commit(stomp_connection *c, const frame *fr, fault *f) {
    static buffer receipt;
    receipt.len = 0;
    write_receipt(c, fr, &receipt);
    return session_commit(c->session, transaction_of(fr), buffer_bytes(&receipt), f);
}

static bool run_abort(stomp_connection *c, const frame *fr, fault *f) {
    return session_abort(c->session, transaction_of(fr), f) && add_receipt(c, fr);
}

static bool run_disconnect(stomp_connection *c, const frame *fr, fault *f) {
    (void)f;
    if (session_flush(c->session))
        add_receipt(c, fr);
    session_end(c->session, OUTCOME_RETURNED);
    return true;
}

bool stomp_command_run(stomp_connection *c, const frame *fr, fault *f) {
    static const struct {
        const char *name;
        bool (*run)(stomp_connection *c, const frame *fr, fault *f);
    } commands[] = {
        {"ACK", run_ack},
        {"NACK", run_nack},
        {"BEGIN", run_begin},
        {"COMMIT", run_commit},
        {"ABORT", run_abort},
        {"SUBSCRIBE", run_subscribe},
        {"UNSUBSCRIBE", run_unsubscribe},
        {"DISCONNECT", run_disconnect},
    };
    if (!c->session)
        return run_connect(c, fr, f);
    if (bytes_equal(fr->command, BYTES("SEND")))
        return run_send(c, fr, f);
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        if (bytes_equal(fr->command, bytes_of(commands[i].name)))
            return commands[i].run(c, fr, f);
    if (frame_connects(fr->command))
        return fault_set(f, FAULT_INVALID, "the client is already connected");
    return fault_set(f, FAULT_INVALID, "%.*s is not a command that a client can send",
                     BYTES_QUOTE(fr->command));
}
