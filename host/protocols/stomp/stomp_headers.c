#include "protocols/stomp/stomp_headers.h"

#include "message/header.h"

#include <stdio.h>

#define PREFETCH_DEFAULT 100
#define PREFETCH_MAX 65535

typedef enum {
    ON_SEND = 1,
    ON_QUEUE = 2,
    ON_TOPIC = 4,
    ON_SUBSCRIBE = ON_QUEUE | ON_TOPIC
} occasion;

#define ALWAYS (ON_SEND | ON_SUBSCRIBE)
#define USE_MAX_DEPTH "a queue's limit is its `maxDepth` in the configuration"
#define USE_DLQ "dead letters go to DLQ.NAME, and expired messages to the queue's `expiryQueue`"
#define NO_STREAMS "there are no streams: a message goes once it is acknowledged"
#define NO_PRIORITIES "consumers have no priorities, and take turns"
#define NO_LOCAL "a client gets its own messages too: mark them with a property, and use a selector"

// Headers that ask for something that is not here, unless they have one of the harmless values.
static const struct {
    const char *name;
    occasion when;
    const char *instead;
    const char *harmless[4];
} lacking[] = {
    {"x-dead-letter-exchange", ALWAYS, USE_DLQ, {NULL}},
    {"x-dead-letter-routing-key", ALWAYS, USE_DLQ, {NULL}},
    {"x-expires", ALWAYS, "a queue lasts until `moonbean delete`, or use auto-delete:true", {NULL}},
    {"x-max-length", ALWAYS, USE_MAX_DEPTH, {NULL}},
    {"x-max-length-bytes", ALWAYS, USE_MAX_DEPTH, {NULL}},
    {"x-overflow", ALWAYS, "a queue at its `maxDepth` refuses producers", {"reject-publish"}},
    {"x-queue-type", ALWAYS, NO_STREAMS, {"classic", "quorum"}},
    {"x-stream-max-segment-size-bytes", ALWAYS, NO_STREAMS, {NULL}},
    {"x-stream-filter-size-bytes", ALWAYS, NO_STREAMS, {NULL}},
    {"x-max-age", ON_SUBSCRIBE, NO_STREAMS, {NULL}},
    {"x-stream-offset", ON_SUBSCRIBE, NO_STREAMS, {NULL}},
    {"x-stream-filter", ON_SUBSCRIBE, NO_STREAMS, {NULL}},
    {"x-stream-match-unfiltered", ON_SUBSCRIBE, NO_STREAMS, {NULL}},
    {"x-message-ttl",
     ON_SUBSCRIBE,
     "a queue has no lifetime of its own: send each message with ttl",
     {NULL}},
    {"x-single-active-consumer",
     ON_SUBSCRIBE,
     "consumers take turns: for order, use JMSXGroupID",
     {"false"}},
    {"x-priority", ON_SUBSCRIBE, NO_PRIORITIES, {"0"}},
    {"exclusive", ON_QUEUE, "only /temp-queue/NAME is private to a connection", {"false"}},
    {"no-local", ON_SUBSCRIBE, NO_LOCAL, {"false"}},
    {"activemq.noLocal", ON_SUBSCRIBE, NO_LOCAL, {"false"}},
    {"activemq.exclusive", ON_QUEUE, "consumers take turns: for order, use JMSXGroupID", {"false"}},
    {"activemq.priority", ON_SUBSCRIBE, NO_PRIORITIES, {"0"}},
    {"activemq.retroactive",
     ON_TOPIC,
     "a topic keeps nothing from before a subscription: make it durable",
     {"false"}},
    {"activemq.maximumPendingMessageLimit",
     ON_TOPIC,
     "nothing is dropped for a slow consumer: send with ttl",
     {"0", "-1"}},
    {"transformation",
     ON_SUBSCRIBE,
     "bodies are delivered as they were sent",
     {"jms-byte", "jms-json", "jms-map-json", "jms-object-json"}},
};

static bytes header(const frame *fr, const char *name) {
    return frame_get(fr, bytes_of(name));
}

bytes stomp_either(const frame *fr, const char *name, const char *synonym) {
    bytes text = header(fr, name);
    return text.ptr ? text : header(fr, synonym);
}

static bool expected(const char *name, const char *what, bytes text, fault *f) {
    return fault_set(f, FAULT_INVALID, "%s: expected %s, got '%.*s'", name, what,
                     BYTES_QUOTE(text));
}

bool stomp_read_flag(const frame *fr, const char *name, bool *out, fault *f) {
    bytes text = header(fr, name);
    if (!text.ptr)
        return true;
    *out = bytes_is_word(text, "true");
    return *out || bytes_is_word(text, "false") || expected(name, "true or false", text, f);
}

static bool refuse_lacking(const frame *fr, occasion now, fault *f) {
    for (size_t i = 0; i < COUNT_OF(lacking); i++) {
        bytes text = lacking[i].when & now ? header(fr, lacking[i].name) : NO_BYTES;
        bool harmless = !text.ptr;
        for (size_t j = 0; !harmless && j < COUNT_OF(lacking[i].harmless) && lacking[i].harmless[j];
             j++)
            harmless = bytes_is_word(text, lacking[i].harmless[j]);
        if (!harmless)
            return fault_set(f, FAULT_INVALID, "%s:%.*s is not supported: %s", lacking[i].name,
                             BYTES_QUOTE(text), lacking[i].instead);
    }
    return true;
}

// What is not a number would be refused by RabbitMQ, so it is some other client's property.
static bool read_lifetime(const frame *fr, const char *name, draft *d, fault *f) {
    uint64_t ttl_ms;
    if (draft_has_header(d, HEADER_TTL) || !frame_number(header(fr, name), &ttl_ms))
        return true;
    if (!d->ttl_ms || (int64_t)ttl_ms < d->ttl_ms)
        d->ttl_ms = (int64_t)ttl_ms;
    return ttl_ms || fault_set(f, FAULT_INVALID,
                               "%s:0 is not supported: a message cannot be for now or never", name);
}

// It goes backwards, as the first of a name counts.
stomp_send stomp_read_send(const frame *fr) {
    stomp_send send = {0};
    for (size_t i = fr->header_count; i-- > 0;) {
        bytes name = fr->headers[i].name, text = fr->headers[i].value;
        if (bytes_equal(name, BYTES("destination")))
            send.destination = text;
        else if (bytes_equal(name, BYTES("transaction")))
            send.transaction = text;
        else if (bytes_equal(name, BYTES("reply-to")) || bytes_equal(name, BYTES("JMSReplyTo")))
            send.reply_to = text;
        else if (bytes_start_with(name, BYTES("x-")) || bytes_equal(name, BYTES("expiration")))
            send.foreign = true;
    }
    return send;
}

bool stomp_apply_foreign(const frame *fr, draft *d, fault *f) {
    uint64_t delay_ms;
    if (!draft_has_header(d, HEADER_DELAY) && frame_number(header(fr, "x-delay"), &delay_ms))
        d->delay_ms = (int64_t)delay_ms;
    return refuse_lacking(fr, ON_SEND, f) && read_lifetime(fr, "expiration", d, f) &&
           read_lifetime(fr, "x-message-ttl", d, f);
}

bytes stomp_next_destination(bytes *list) {
    const char *comma = memchr(list->ptr, ',', list->len);
    bytes first = {list->ptr, comma ? (size_t)(comma - list->ptr) : list->len};
    *list = comma ? bytes_after(*list, first.len + 1) : NO_BYTES;
    return frame_trim(first);
}

bool stomp_is_composite(bytes destination) {
    if (!destination.ptr || !memchr(destination.ptr, ',', destination.len))
        return false;
    for (destination_spelling s; destination.ptr;)
        if (!destination_read(stomp_next_destination(&destination), &s) || !s.stated)
            return false;
    return true;
}

// ActiveMQ sets any member of its consumer that is named so. Those that change nothing are here.
static bool refuse_unknown_options(const frame *fr, fault *f) {
    static const char *const known[] = {"browser",
                                        "dispatchAsync",
                                        "exclusive",
                                        "maximumPendingMessageLimit",
                                        "noLocal",
                                        "noRangeAcks",
                                        "optimizedAcknowledge",
                                        "prefetchSize",
                                        "priority",
                                        "retroactive",
                                        "selector",
                                        "subscriptionName"};
    for (size_t i = 0; i < fr->header_count; i++) {
        bytes name = fr->headers[i].name;
        bool sound = !bytes_start_with(name, BYTES("activemq."));
        for (size_t j = 0; !sound && j < COUNT_OF(known); j++)
            sound = bytes_equal(bytes_after(name, strlen("activemq.")), bytes_of(known[j]));
        if (!sound)
            return fault_set(f, FAULT_INVALID, "%.*s is not a supported option of ActiveMQ's",
                             BYTES_QUOTE(name));
    }
    return true;
}

static bool read_mode(const frame *fr, subscription_request *request, fault *f) {
    static const char *const modes[] = {[ACK_WHEN_WRITTEN] = "auto",
                                        [ACK_CUMULATIVE] = "client",
                                        [ACK_INDIVIDUAL] = "client-individual"};
    bytes text = header(fr, "ack");
    for (request->mode = 0; request->mode < COUNT_OF(modes); request->mode++)
        if (!text.ptr || bytes_is_word(text, modes[request->mode]))
            return true;
    return expected("ack", "auto, client or client-individual", text, f);
}

// Artemis counts bytes, and -1 is no limit.
static bool read_flow(const frame *fr, subscription_request *request, fault *f) {
    const char *name =
        header(fr, "prefetch-count").ptr ? "prefetch-count" : "activemq.prefetchSize";
    bytes count = header(fr, name), window = header(fr, "consumer-window-size");
    uint64_t prefetch = window.ptr ? PREFETCH_MAX : PREFETCH_DEFAULT, window_bytes;
    if (count.ptr && !frame_number(count, &prefetch))
        return expected(name, "a whole number", count, f);
    request->credit = prefetch && prefetch < PREFETCH_MAX ? (int64_t)prefetch : PREFETCH_MAX;
    if (!window.ptr || bytes_equal(window, BYTES("-1")))
        return true;
    if (!frame_number(window, &window_bytes))
        return expected("consumer-window-size", "a number of bytes, or -1", window, f);
    request->window_bytes = window_bytes ? window_bytes : 1;
    return true;
}

static bool read_source(const frame *fr, stomp_subscription *out, fault *f) {
    bytes text = header(fr, "destination"), type = header(fr, "subscription-type");
    destination_kind wanted = DESTINATION_QUEUE;
    if (type.ptr && !destination_read_routing(type, &wanted))
        return expected("subscription-type", "ANYCAST or MULTICAST", type, f);
    if (!destination_parse_source(text, wanted, &out->source, f))
        return false;
    bytes canonical = bytes_of(out->source.canonical);
    destination_kind kind = destination_kind_of(canonical);
    // The session tells its own temporary queues from others' by their spelling.
    out->request.destination = kind == DESTINATION_TEMPORARY ? text : canonical;
    return !type.ptr || (wanted == DESTINATION_TOPIC) == (kind == DESTINATION_TOPIC) ||
           fault_set(f, FAULT_INVALID, "subscription-type: says %.*s, but %.*s is a %s",
                     BYTES_QUOTE(type), BYTES_QUOTE(text),
                     kind == DESTINATION_TOPIC ? "topic" : "queue");
}

static bytes durable_name(const frame *fr) {
    bytes name = stomp_either(fr, "durable-subscription-name", "activemq.subscriptionName");
    return name.ptr ? name : header(fr, "durable-subscriber-name");
}

static bool read_durable_flag(const frame *fr, bool *durable, fault *f) {
    bool persistent = false;
    bool sound = stomp_read_flag(fr, "durable", durable, f) &&
                 stomp_read_flag(fr, "persistent", &persistent, f);
    *durable |= persistent;
    return sound;
}

// RabbitMQ gives a topic's subscriber a queue, which anybody who names it shares. It is called by
// x-queue-name, or if it is durable by the subscription's id and topic.
static bool read_rabbitmq_name(const frame *fr, stomp_subscription *out, fault *f) {
    subscription_request *r = &out->request;
    bool exclusive = false;
    if (!read_durable_flag(fr, &r->durable, f) || !stomp_read_flag(fr, "exclusive", &exclusive, f))
        return false;
    r->name = header(fr, "x-queue-name");
    if (r->durable && !r->name.len) {
        if (!header(fr, "id").len)
            return fault_set(f, FAULT_INVALID, "durable:true needs an id or an x-queue-name");
        snprintf(out->name, sizeof out->name, "%.*s@%s", (int)r->id.len, r->id.ptr,
                 destination_name(r->destination).ptr);
        r->name = bytes_of(out->name);
    }
    bool lasts = header(fr, "auto-delete").ptr ? !r->auto_delete : r->durable;
    r->durable = r->name.len && lasts && !exclusive;
    r->shared = !exclusive;
    r->unscoped = r->disposable = true;
    return true;
}

static bool read_name(const frame *fr, stomp_subscription *out, fault *f) {
    subscription_request *r = &out->request;
    r->name = bytes_of(out->source.subscription);
    if (r->name.len)
        return r->durable = r->shared = r->unscoped = true;
    r->name = durable_name(fr);
    r->durable = r->name.len;
    if (r->durable)
        return true;
    r->name = header(fr, "subscription-name");
    return r->name.len ? read_durable_flag(fr, &r->durable, f) : read_rabbitmq_name(fr, out, f);
}

static bool read_topic_options(const frame *fr, stomp_subscription *out, fault *f) {
    subscription_request *r = &out->request;
    bool exclusive = false;
    if (r->browses)
        return fault_set(f, FAULT_INVALID, "browser:true needs a queue, as a topic holds nothing");
    if (!refuse_lacking(fr, ON_TOPIC, f) || !read_name(fr, out, f) ||
        !stomp_read_flag(fr, "shared", &r->shared, f) ||
        !stomp_read_flag(fr, "activemq.exclusive", &exclusive, f))
        return false;
    r->auto_delete = false;
    return !(exclusive && r->shared && r->name.len) || refuse_lacking(fr, ON_QUEUE, f);
}

bool stomp_read_subscribe(const frame *fr, stomp_subscription *out, fault *f) {
    subscription_request *r = &out->request;
    *r = (subscription_request){.id = stomp_either(fr, "id", "destination"),
                                .selector = stomp_either(fr, "selector", "activemq.selector")};
    if (!header(fr, "destination").ptr)
        return fault_set(f, FAULT_INVALID, "SUBSCRIBE needs a destination header");
    if (!read_source(fr, out, f) || !refuse_unknown_options(fr, f) || !read_mode(fr, r, f) ||
        !read_flow(fr, r, f) || !stomp_read_flag(fr, "activemq.browser", &r->browses, f) ||
        !stomp_read_flag(fr, "browser", &r->browses, f) ||
        !stomp_read_flag(fr, "auto-delete", &r->auto_delete, f))
        return false;
    destination_kind kind = destination_kind_of(bytes_of(out->source.canonical));
    if (kind == DESTINATION_TOPIC)
        return read_topic_options(fr, out, f);
    r->auto_delete &= kind == DESTINATION_QUEUE;
    return stomp_read_flag(fr, "shared", &r->shared, f) &&
           (kind == DESTINATION_TEMPORARY || refuse_lacking(fr, ON_QUEUE, f));
}

// STOMP 1.0 may name the subscription by its destination.
bool stomp_read_unsubscribe(const frame *fr, stomp_subscription *out, fault *f) {
    subscription_request *r = &out->request;
    *r = (subscription_request){.id = stomp_either(fr, "id", "destination"),
                                .name = durable_name(fr)};
    if (!r->id.ptr && !r->name.len)
        return fault_set(f, FAULT_INVALID, "UNSUBSCRIBE needs an id or a destination header");
    if (!header(fr, "id").ptr && r->id.ptr && !read_source(fr, out, f))
        return false;
    r->durable = r->name.len;
    return r->durable || read_durable_flag(fr, &r->durable, f);
}
