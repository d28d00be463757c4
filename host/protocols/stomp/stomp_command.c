#include "protocols/stomp/stomp_command.h"

#include "protocols/stomp/stomp_headers.h"

#include <inttypes.h>

#define HEART_BEAT_MIN_MS 100
// No client can name a transaction so.
#define COMPOSITE_TRANSACTION BYTES("\0")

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
    // Clients offer heart-beats before they know the version, and then send none in 1.0.
    if (version == STOMP_1_0)
        sends_ms = 0;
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
    frame_put(w, BYTES("response-id"), frame_get(fr, BYTES("request-id")));
    buffer_printf(w.out, "heart-beat:%" PRId64 ",%" PRId64 "\n", beat_interval_ms(wants_ms),
                  beat_interval_ms(sends_ms));
    frame_end(w);
    session_flush(c->session);
    return add_receipt(c, fr);
}

static bool send_one(session *s, const frame *fr, const stomp_send *send, fault *f) {
    static draft d;
    draft_begin(&d);
    if (!session_address(s, &d, send->destination, send->reply_to, f) ||
        !frame_fill_draft(fr, &d, f) || (send->foreign && !stomp_apply_foreign(fr, &d, f)))
        return false;
    message *m = draft_finish(&d, fr->body, f);
    return m && session_send(s, m, send->transaction, f);
}

static bool commit(stomp_connection *c, const frame *fr, bytes transaction, fault *f) {
    static buffer receipt;
    receipt.len = 0;
    write_receipt(c, fr, &receipt);
    return session_commit(c->session, transaction, buffer_bytes(&receipt), f);
}

// To all of them or to none.
static bool send_composite(stomp_connection *c, const frame *fr, stomp_send send, fault *f) {
    bool alone = !send.transaction.ptr;
    if (alone)
        send.transaction = COMPOSITE_TRANSACTION;
    bool sent = !alone || session_begin(c->session, send.transaction, f);
    for (bytes list = send.destination; sent && list.ptr;) {
        send.destination = stomp_next_destination(&list);
        sent = send_one(c->session, fr, &send, f);
    }
    return sent && (alone ? commit(c, fr, send.transaction, f) : add_receipt(c, fr));
}

static bool run_send(stomp_connection *c, const frame *fr, fault *f) {
    stomp_send send = stomp_read_send(fr);
    if (stomp_is_composite(send.destination))
        return send_composite(c, fr, send, f);
    return send_one(c->session, fr, &send, f) && add_receipt(c, fr);
}

static bool run_subscribe(stomp_connection *c, const frame *fr, fault *f) {
    stomp_subscription wanted;
    return stomp_read_subscribe(fr, &wanted, f) &&
           session_subscribe(c->session, &wanted.request, f) && add_receipt(c, fr);
}

static bool run_unsubscribe(stomp_connection *c, const frame *fr, fault *f) {
    stomp_subscription unwanted;
    return stomp_read_unsubscribe(fr, &unwanted, f) &&
           session_unsubscribe(c->session, &unwanted.request, f) && add_receipt(c, fr);
}

// STOMP 1.2 names a delivery by its `ack` header, and earlier versions by the message's id.
static bool acknowledge(stomp_connection *c, const frame *fr, outcome result, fault *f) {
    session *s = c->session;
    bytes subscription_id = NO_BYTES;
    uint64_t number;
    held_delivery *h = NULL;
    if (stomp_connection_read_ack(frame_get(fr, BYTES("id")), &subscription_id, &number))
        h = session_find_number(s, subscription_id, number);
    if (!h) {
        bytes named = frame_get(fr, BYTES("subscription")),
              id = stomp_either(fr, "message-id", "id");
        if (session_browses(s, subscription_id) || session_browses(s, named))
            return add_receipt(c, fr);
        h = id.ptr ? session_find_message(s, named, id) : NULL;
        if (!h)
            return fault_set(f, FAULT_NOT_FOUND,
                             "%.*s: '%.*s' names no message that awaits one: it is settled or was "
                             "given back, or its subscription has ack:auto",
                             BYTES_QUOTE(fr->command), BYTES_QUOTE(id));
    }
    return session_acknowledge(s, h, result, transaction_of(fr), f) && add_receipt(c, fr);
}

static bool run_ack(stomp_connection *c, const frame *fr, fault *f) {
    return acknowledge(c, fr, OUTCOME_ACKNOWLEDGED, f);
}

// RabbitMQ's clients say requeue:false for a message that should not come again.
static bool run_nack(stomp_connection *c, const frame *fr, fault *f) {
    bool requeues = true;
    return stomp_read_flag(fr, "requeue", &requeues, f) &&
           acknowledge(c, fr, requeues ? OUTCOME_FAILED : OUTCOME_REJECTED, f);
}

static bool run_begin(stomp_connection *c, const frame *fr, fault *f) {
    if (!transaction_of(fr).ptr)
        return fault_set(f, FAULT_INVALID, "BEGIN needs a transaction header");
    return session_begin(c->session, transaction_of(fr), f) && add_receipt(c, fr);
}

static bool run_commit(stomp_connection *c, const frame *fr, fault *f) {
    return commit(c, fr, transaction_of(fr), f);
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
