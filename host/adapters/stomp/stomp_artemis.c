// ActiveMQ Artemis. A destination is a bare address, and a header says how it routes: as it comes,
// it reads no prefix, and takes every address for a topic.
#include "adapters/stomp/stomp_dialect.h"

#include <ctype.h>

// Its window is in bytes. This is what one message of the prefetch counts for.
#define MESSAGE_BYTES 1024

static bytes routing_type(const stomp_address *a) {
    return a->kind == DESTINATION_TOPIC ? BYTES("MULTICAST") : BYTES("ANYCAST");
}

static bool spell(destination_kind kind, bytes name, buffer *out) {
    buffer_append(out, name);
    return kind != DESTINATION_TEMPORARY;
}

// Its filters have their own names for JMS's headers, which only its JMS client translates.
static bytes translate_token(bytes token, bool about_mode) {
    static const char *const names[][2] = {
        {"JMSDeliveryMode", "AMQDurable"}, {"JMSPriority", "AMQPriority"},
        {"JMSTimestamp", "AMQTimestamp"},  {"JMSExpiration", "AMQExpiration"},
        {"JMSMessageID", "AMQUserID"},     {"JMSXGroupID", "AMQGroupID"},
        {"'PERSISTENT'", "'DURABLE'"},     {"'NON_PERSISTENT'", "'NON_DURABLE'"},
    };
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (bytes_equal(token, bytes_of(names[i][0])) && (about_mode || token.ptr[0] != '\''))
            return bytes_of(names[i][1]);
    return token;
}

static bool is_name_byte(char byte) {
    return isalnum((unsigned char)byte) || byte == '_' || byte == '$' || byte & 0x80;
}

static bytes translate_selector(const char *selector, buffer *out) {
    out->len = 0;
    // Without this, no header from a STOMP producer compares with a number.
    buffer_append(out, BYTES("convert_string_expressions:"));
    bool about_mode = strstr(selector, "JMSDeliveryMode") != NULL;
    for (const char *start = selector, *end; *start; start = end) {
        end = start + 1;
        if (*start == '\'' || *start == '"') {
            end = strchrnul(end, *start);
            end += *end != '\0';
        }
        while (is_name_byte(*start) && is_name_byte(*end))
            end++;
        buffer_append(out, translate_token((bytes){start, (size_t)(end - start)}, about_mode));
    }
    return buffer_bytes(out);
}

static bool check_subscription(stomp_session *s, fault *f) {
    bool names_queue = memmem(s->address.text.ptr, s->address.text.len, "::", 2) != NULL;
    return !names_queue || !s->link->options.selector || s->address.kind != DESTINATION_TOPIC ||
           fault_set(
               f, FAULT_INVALID,
               "Artemis ignores a selector on %s, which names one queue of a topic: subscribe "
               "to the topic, or drop the selector",
               s->link->options.destination);
}

static void subscribe(stomp_session *s, frame_writer w) {
    frame_put(w, BYTES("subscription-type"), routing_type(&s->address));
    size_t prefetch = (size_t)link_number(s->link, "prefetch");
    // A window of 0 is one message at a time.
    frame_put_number(w, BYTES("consumer-window-size"), prefetch > 1 ? prefetch * MESSAGE_BYTES : 0);
    // A subscription that exists keeps its address and its filter, whatever is asked for.
    frame_put(w, BYTES("durable-subscription-name"), stomp_session_durable_name(s, true));
    if (s->link->options.selector)
        frame_put(w, BYTES("selector"), translate_selector(s->link->options.selector, &s->scratch));
}

// From 2.33 it is "consumer,message", and each delivery has another consumer.
static bytes identify(const frame *fr) {
    bytes id = frame_get(fr, BYTES("message-id"));
    const char *comma = id.len ? memchr(id.ptr, ',', id.len) : NULL;
    return comma ? bytes_after(id, (size_t)(comma + 1 - id.ptr)) : id;
}

static void note_size(stomp_session *s, const frame *fr) {
    size_t size = fr->command.len + fr->body.len;
    for (size_t i = 0; i < fr->header_count; i++)
        size += fr->headers[i].name.len + fr->headers[i].value.len + 2;
    if (size <= MESSAGE_BYTES)
        return;
    size_t fitting = (size_t)link_number(s->link, "prefetch") * MESSAGE_BYTES / size;
    if (fitting < s->prefetch)
        s->prefetch = fitting ? fitting : 1;
}

// Of a message from its JMS client, which sets __AMQ_CID. Artemis reads each body but bytes as if
// it were text. A map's count of entries then passes for a length, and the text starts with a NUL.
static const char *find_unreadable(const stomp_session *s, const frame *fr) {
    if (bytes_start_with(fr->body, BYTES("\0")) && !frame_get(fr, BYTES("content-length")).ptr)
        return "it is a MapMessage, which Artemis cannot send over STOMP";
    return stomp_session_doubts(s, fr)
               ? "Artemis sent no body, as it does for an ObjectMessage or a MapMessage of one "
                 "entry "
                 "as for an empty message; if producers send only text and bytes, set the "
                 "connection's acceptEmpty"
               : NULL;
}

static stomp_reading read_message(stomp_session *s, const frame *fr, arrival *a,
                                  bytes *destination) {
    note_size(s, fr);
    bytes prefix = s->address.kind == DESTINATION_TOPIC ? BYTES(TOPIC_PREFIX) : BYTES(QUEUE_PREFIX);
    // The prefix is there if the producer used one that its acceptor knows.
    if (!bytes_start_with(*destination, prefix)) {
        s->scratch.len = 0;
        stomp_spell_prefixed(s->address.kind, *destination, &s->scratch);
        *destination = buffer_bytes(&s->scratch);
    }
    if (frame_get(fr, BYTES("__AMQ_CID")).ptr && (a->defect = find_unreadable(s, fr)))
        a->body_type = BODY_NONE;
    return READ_DELIVER;
}

// A Java requester's reply-to has a scheme, and its temporary queue is an address like any other.
static bool prepare_send(stomp_session *s, fault *f) {
    (void)f;
    buffer *text = &s->address.text;
    size_t scheme_len = strlen("temp-queue://");
    if (!s->address.foreign)
        return true;
    if (bytes_start_with(buffer_bytes(text), BYTES("temp-topic://")))
        s->address.kind = DESTINATION_TOPIC;
    text->len -= scheme_len;
    memmove(text->ptr, text->ptr + scheme_len, text->len);
    return true;
}

static void put_routing_type(stomp_session *s, frame_writer w, const departure *d) {
    (void)d;
    frame_put(w, BYTES("destination-type"), routing_type(&s->address));
}

static void name_reply_topic(stomp_address *a, bytes written) {
    (void)written;
    if (a->kind != DESTINATION_TOPIC)
        return;
    bytes scheme = BYTES("topic://");
    size_t name_len = a->text.len;
    buffer_extend(&a->text, scheme.len);
    memmove(a->text.ptr + scheme.len, a->text.ptr, name_len);
    memcpy(a->text.ptr, scheme.ptr, scheme.len);
}

const stomp_dialect artemis_dialect = {
    .name = "artemis",
    .signature = "Artemis",
    .selects = true,
    .nuls_in_text = true,
    .any_words = "#",
    .wildcard_queues = true,
    .own_prefixes = (const char *const[]){"temp-queue://", "temp-topic://", NULL},
    .spell = spell,
    .dedup_header = "_AMQ_DUPL_ID",
    .group_header = "_AMQ_GROUP_ID",
    .envelope = (const char *const[]){"destination-type", NULL},
    .steering = (const char *const[]){"destination-type", NULL},
    .check_subscription = check_subscription,
    .subscribe = subscribe,
    .identify = identify,
    .read = read_message,
    .prepare_send = prepare_send,
    .send = put_routing_type,
    .reply_to = name_reply_topic,
};
