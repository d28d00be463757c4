#include "protocols/stomp/stomp_connection.h"

#include "base/decimal.h"
#include "message/destination.h"
#include "message/header.h"

static void write_replies(peer *p, bytes frames) {
    buffer_append(&p->out, frames);
}

// An ERROR frame takes the place of the frames, and names the first receipt that it withholds.
static void write_refusal(peer *p, bytes frames, const fault *why) {
    frame_parser parser = {.version = stomp_connection_of(p)->parser.version, .trusting = true};
    frame first;
    fault ignored;
    bool found = frame_parse(&parser, &frames, false, &first, &ignored) == FRAME_READY;
    frame_write_error(&p->out, parser.version,
                      found ? frame_get(&first, BYTES("receipt-id")) : NO_BYTES, why);
    frame_parser_free(&parser);
}

static void put_reply_to(frame_writer w, bytes reply_to) {
    char name[DESTINATION_SIZE];
    if (bytes_start_with(reply_to, BYTES(TEMPORARY_PREFIX)) && reply_to.len < sizeof name - 8) {
        bytes rest = destination_name(reply_to);
        char *end = mempcpy(stpcpy(name, REMOTE_TEMPORARY_PREFIX), rest.ptr, rest.len);
        reply_to = (bytes){name, (size_t)(end - name)};
    }
    frame_put(w, HEADER_TEXT(FIELD_REPLY_TO), reply_to);
}

// NUMBER/SUBSCRIPTION, which says where to look for the delivery.
static void put_ack(frame_writer w, const outgoing *o) {
    char digits[DECIMAL_SIZE];
    buffer_append(w.out, BYTES("ack:"));
    buffer_append(w.out, decimal_write_digits(o->number, digits));
    buffer_put(w.out, '/');
    frame_end_header(w, o->subscription_id);
}

bool stomp_connection_read_ack(bytes ack, bytes *subscription_id, uint64_t *number) {
    const char *slash = ack.ptr ? memchr(ack.ptr, '/', ack.len) : NULL;
    if (!slash)
        return false;
    size_t digits = (size_t)(slash - ack.ptr);
    *subscription_id = bytes_after(ack, digits + 1);
    return frame_number((bytes){ack.ptr, digits}, number);
}

// All that an id has to escape is the colon of its "ID:".
static void put_id(frame_writer w, const message *m) {
    char text[MESSAGE_ID_SIZE];
    buffer_append(w.out,
                  w.version == STOMP_1_0 ? BYTES("message-id:ID:") : BYTES("message-id:ID\\c"));
    buffer_append(w.out, bytes_after(message_id_text(m, text), strlen("ID:")));
    buffer_put(w.out, '\n');
}

static frame_writer begin_message(peer *p, const outgoing *o) {
    frame_writer w = frame_begin(&p->out, stomp_connection_of(p)->parser.version, BYTES("MESSAGE"));
    frame_put_value(w, HEADER_TEXT(HEADER_SUBSCRIPTION), o->subscription_id);
    if (o->delivery)
        put_id(w, o->delivery->message);
    else
        frame_put_number(w, HEADER_TEXT(HEADER_MESSAGE_ID), 0);
    if (o->awaits_ack && w.version == STOMP_1_2)
        put_ack(w, o);
    frame_put_value(w, HEADER_TEXT(FIELD_DESTINATION), o->destination);
    return w;
}

static void write_message(peer *p, const outgoing *o) {
    frame_writer w = begin_message(p, o);
    if (!o->delivery) { // as ActiveMQ marks it
        frame_put(w, BYTES("browser"), BYTES("end"));
        frame_end_with(w, BYTES(""));
        return;
    }
    const message *m = o->delivery->message;
    if (message_has(m, FIELD_REPLY_TO))
        put_reply_to(w, message_field(m, FIELD_REPLY_TO));
    frame_put_plain(w, HEADER_TEXT(HEADER_REDELIVERED),
                    o->delivery->redelivered ? BYTES("true") : BYTES("false"));
    frame_put_number(w, HEADER_TEXT(HEADER_DELIVERY_COUNT), o->delivery->count);
    if (message_property(m, HEADER_TEXT(HEADER_TIMESTAMP)).type == VALUE_NULL)
        frame_put_number(w, HEADER_TEXT(HEADER_TIMESTAMP), (uint64_t)m->timestamp_ms);
    frame_put_message(w, m, 1U << FIELD_DESTINATION | 1U << FIELD_REPLY_TO);
    frame_end_with(w, message_body(m));
}

const session_protocol stomp_connection_protocol = {
    .name = "STOMP",
    .label = "stomp",
    .refused_reason = "a STOMP consumer sent NACK",
    .dropped_reason = "a STOMP consumer's connection ended before it acknowledged the message",
    .returned_reason = "a STOMP consumer left without acknowledging the message",
    .reply = write_replies,
    .refuse = write_refusal,
    .deliver = write_message,
};
