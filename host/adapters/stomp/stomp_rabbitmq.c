// RabbitMQ's STOMP plugin, which turns each frame into AMQP 0-9-1 methods.
#include "adapters/stomp/stomp_dialect.h"
#include "base/clock.h"

#include <xxhash.h>

// RabbitMQ confirms a send to a queue that is not there. One that was found is trusted this long.
#define TRUST_NS (5000 * NS_PER_MS)
#define QUEUES_REMEMBERED 256
// Of a quorum queue, from RabbitMQ 4.
#define DEFAULT_DELIVERY_LIMIT 20

typedef struct {
    uint64_t hash;
    int64_t until_ns;
} found_queue;

static bool spell(destination_kind kind, bytes name, buffer *out) {
    bool known = stomp_spell_prefixed(kind, BYTES(""), out);
    for (size_t i = 0; i < name.len; i++)
        buffer_append(out, name.ptr[i] == '/' ? BYTES("%2F") : (bytes){name.ptr + i, 1});
    return known;
}

static void subscribe(stomp_session *s, frame_writer w) {
    frame_put_number(w, BYTES("prefetch-count"), s->prefetch);
    if (!link_text(s->link, "topic"))
        return;
    // Listeners that select differently must not share a queue.
    bytes name = stomp_session_durable_name(s, s->link->options.selector != NULL);
    // An exclusive queue goes with its connection, and the default depends on the version.
    frame_put(w, BYTES("exclusive"), name.ptr ? BYTES("false") : BYTES("true"));
    if (!name.ptr)
        return;
    frame_put(w, BYTES("x-queue-name"), name);
    frame_put(w, BYTES("durable"), BYTES("true"));
    frame_put(w, BYTES("auto-delete"), BYTES("false"));
}

static uint64_t delivery_limit(const stomp_session *s) {
    if (link_text(s->link, "deliveryLimit"))
        return (uint64_t)link_number(s->link, "deliveryLimit");
    return strstr(stomp_client_server(s->client), "RabbitMQ/3.") ? 0 : DEFAULT_DELIVERY_LIMIT;
}

// A quorum queue counts each hand-back, and drops the message that passes its limit. The last two
// deliveries become dead letters, so that one may be cut short by a crash.
static stomp_reading read_message(stomp_session *s, const frame *fr, arrival *a,
                                  bytes *destination) {
    (void)destination;
    uint64_t returns;
    if (a->redelivered && frame_number(frame_get(fr, BYTES("x-delivery-count")), &returns) &&
        delivery_limit(s) && returns + 1 >= delivery_limit(s))
        a->defect = "it has gone back to its quorum queue so often that RabbitMQ would soon drop "
                    "it at the delivery limit";
    return READ_DELIVER;
}

// STOMP has no way to ask. Only a stream takes this subscription, so it consumes nothing, and the
// refusal tells a missing queue from any other. A refusal ends its connection.
static bool find_queue(stomp_session *s, fault *f) {
    stomp_client *probe = stomp_session_dial(s->link, f);
    if (!probe)
        return false;
    frame_writer w = stomp_client_begin(probe, BYTES("SUBSCRIBE"));
    frame_put(w, BYTES("id"), BYTES("probe"));
    frame_put(w, BYTES("destination"), buffer_bytes(&s->address.text));
    frame_put(w, BYTES("ack"), BYTES("client-individual"));
    frame_put(w, BYTES("prefetch-count"), BYTES("1"));
    frame_put(w, BYTES("x-stream-offset"), BYTES("next"));
    frame_put(w, BYTES("receipt"), BYTES("probe"));
    frame_end(w);
    frame answer = {0};
    frame_status status = stomp_session_await(s, probe, &answer, f);
    // A user who may not read the queue can't find out, and sends regardless.
    static const char *const present[] = {"precondition_failed", "resource_locked",
                                          "access_refused", NULL};
    bool found =
        status == FRAME_READY || (bytes_equal(answer.command, BYTES("ERROR")) &&
                                  stomp_listed(present, frame_get(&answer, BYTES("message"))));
    stomp_client_close(probe);
    return found;
}

static bool check_existing_queue(stomp_session *s, fault *f) {
    if (!s->state)
        s->state = memset(memory_alloc(QUEUES_REMEMBERED * sizeof(found_queue)), 0,
                          QUEUES_REMEMBERED * sizeof(found_queue));
    uint64_t hash = XXH3_64bits(s->address.text.ptr, s->address.text.len);
    found_queue *slot = (found_queue *)s->state + hash % QUEUES_REMEMBERED;
    if (slot->hash == hash && clock_monotonic_ns() < slot->until_ns)
        return true;
    if (!stomp_session_settle(s, f) || !find_queue(s, f))
        return false;
    *slot = (found_queue){hash, clock_monotonic_ns() + TRUST_NS};
    return true;
}

// A connection declares each /queue/ once, so only a new one makes a deleted queue again.
static bool renew_declarations(stomp_session *s, fault *f) {
    if (clock_monotonic_ns() - s->opened_ns < TRUST_NS)
        return true;
    stomp_client *fresh = stomp_session_settle(s, f) ? stomp_session_dial(s->link, f) : NULL;
    if (!fresh)
        return false;
    fault ignored; // all that was sent on it has been confirmed
    frame_end(stomp_client_begin(s->client, BYTES("DISCONNECT")));
    stomp_client_flush(s->client, &ignored);
    stomp_client_close(s->client);
    s->client = fresh;
    s->opened_ns = clock_monotonic_ns();
    return true;
}

static bool check_send(stomp_session *s, fault *f) {
    bytes address = buffer_bytes(&s->address.text);
    if (bytes_start_with(address, BYTES("/amq/queue/")))
        return check_existing_queue(s, f);
    return !bytes_start_with(address, BYTES(QUEUE_PREFIX)) || renew_declarations(s, f);
}

// `persistent:false` would also declare the queue exclusive, and so delete it with the connection.
static void put_persistence(stomp_session *s, frame_writer w, const departure *d) {
    (void)s;
    if (d->message->persistent)
        frame_put(w, BYTES("persistent"), BYTES("true"));
}

// An AMQP responder takes a queue's bare name, and a STOMP one a destination.
static void name_reply_queue(stomp_address *a, bytes written) {
    if (a->foreign || a->kind != DESTINATION_QUEUE ||
        bytes_start_with(written, BYTES(QUEUE_PREFIX)))
        return;
    bytes name = destination_name(buffer_bytes(&a->text));
    if (memchr(name.ptr, '%', name.len) && !bytes_equal(name, written))
        return;
    memmove(a->text.ptr, name.ptr, name.len);
    a->text.len = name.len;
}

const stomp_dialect rabbitmq_dialect = {
    .name = "rabbitmq",
    .signature = "RabbitMQ",
    .any_words = "#",
    .own_prefixes = (const char *const[]){"/exchange/", "/amq/queue/", "/reply-queue/", NULL},
    .spell = spell,
    // Its message-id names the delivery; only a producer can name the message.
    .producer_id_header = "amqp-message-id",
    .dedup_header = "amqp-message-id",
    .timestamps_in_seconds = true,
    .strict_reply_to = true,
    .steering = (const char *const[]){"persistent", "durable", "exclusive", "auto-delete", NULL},
    .hopeless = (const char *const[]){"Invalid destination", "invalid expiration",
                                      "user_id property", "message size", NULL},
    .usual_frame_limit = (size_t)4 << 20,
    .subscribe = subscribe,
    .read = read_message,
    .prepare_send = check_send,
    .send = put_persistence,
    .reply_to = name_reply_queue,
};
