// ActiveMQ Classic. Over STOMP it sends a map or an object with no body, unless it is asked to
// convert them, and then it hangs up at each one that it can't convert, without saying which. So a
// link has two kinds of session:
//
//   converting  the usual kind. If one breaks, the next is plain.
//   plain       lasts until a message has no body. The first of those that the broken session
//               did not get is the suspect, and the next session converts. If that one also breaks
//               without getting it, the suspect is dead-lettered when it comes again.
#include "adapters/stomp_dialect.h"
#include "adapters/stomp_xstream.h"
#include "base/clock.h"

#include <xxhash.h>

// More than the largest prefetch.
#define MOST_REMEMBERED 16384
// How long a plain session looks for a suspect behind the messages that it passes over.
#define SEARCH_NS (1000 * NS_PER_MS)

// What outlasts a session. Messages are known by the hashes of their ids.
typedef struct {
    bool plain; // the present session
    bool next_is_plain;
    bool suspect_tried;
    uint64_t suspect;
    size_t converted_count; // what the last converting session got that a plain one can't read
    uint64_t converted[MOST_REMEMBERED];
} history;

static pthread_key_t history_key;

__attribute__((constructor)) static void make_history_key(void) {
    if (pthread_key_create(&history_key, free) != 0)
        abort();
}

// A link has a thread of its own.
static history *link_history(void) {
    history *h = pthread_getspecific(history_key);
    if (!h && pthread_setspecific(history_key, h = NEW(history)) != 0)
        abort();
    return h;
}

// Advisories come as JSON, unless they are converted to something else.
static bool wants_maps(const stomp_session *s) {
    return link_text(s->link, "maps") &&
           !bytes_start_with(buffer_bytes(&s->address.text), BYTES("/topic/ActiveMQ.Advisory."));
}

static void subscribe(stomp_session *s, frame_writer w) {
    history *h = link_history();
    if (!s->answered) {
        h->plain = h->next_is_plain || !wants_maps(s);
        if (!h->plain)
            h->converted_count = 0;
    }
    frame_put_number(w, BYTES("activemq.prefetchSize"), s->prefetch);
    frame_put(w, BYTES("activemq.subscriptionName"), stomp_session_durable_name(s, false));
    frame_put(w, BYTES("selector"), bytes_of(s->link->options.selector));
    // Its JSON turns the string "10.0" into 10. Its XML keeps each value, and names the type.
    if (!h->plain)
        frame_put(w, BYTES("transformation"), BYTES("jms-xml"));
}

static void note_end(stomp_session *s) {
    history *h = s->link->in && s->failed ? link_history() : NULL;
    // A non-durable subscription's messages are gone with it, so there is no suspect to look for.
    if (!h || h->plain || (s->answered && link_text(s->link, "transient")))
        return;
    h->next_is_plain = h->suspect_tried = true;
    link_hurry(s->link);
}

// The third part from the end of an id is the producer's session, which is -1 for a STOMP client.
static bool is_from_stomp(bytes id) {
    for (int part = 0; part < 2; part++) {
        const char *colon = id.len ? memrchr(id.ptr, ':', id.len) : NULL;
        id.len = colon ? (size_t)(colon - id.ptr) : 0;
    }
    return id.len >= 3 && memcmp(id.ptr + id.len - 3, ":-1", 3) == 0;
}

static stomp_reading refuse(arrival *a, body_type type, const char *reason) {
    a->body_type = type;
    a->defect = reason;
    return READ_REFUSE;
}

static stomp_reading read_converted(stomp_session *s, const frame *fr, arrival *a, history *h,
                                    uint64_t hash) {
    bytes form = frame_get(fr, BYTES("transformation"));
    bool map = bytes_equal(form, BYTES("jms-map-xml"));
    bool object = bytes_equal(form, BYTES("jms-object-xml"));
    if (hash == h->suspect)
        h->suspect = 0;
    if (map || object || !fr->body.len)
        h->converted[h->converted_count++ % MOST_REMEMBERED] = hash;
    if (object)
        return refuse(a, BODY_OBJECT,
                      "it is an ObjectMessage, which only Java can read; the body here is "
                      "ActiveMQ's XML for it");
    if (map && !xstream_map_to_json(fr->body, &s->body))
        return refuse(a, BODY_TEXT,
                      "it is a MapMessage with a value that has no form in JSON; the body here is "
                      "ActiveMQ's XML for it");
    if (map) {
        a->body = buffer_bytes(&s->body);
        a->body_type = BODY_MAP;
    } else if (stomp_session_doubts(s, fr) && !is_from_stomp(a->producer_id)) {
        return refuse(
            a, BODY_NONE,
            "ActiveMQ sent no body, as it does for a StreamMessage as for an empty "
            "TextMessage; if producers send no streams, set the connection's acceptEmpty");
    }
    return READ_DELIVER;
}

static bool was_converted(const history *h, uint64_t hash) {
    for (size_t i = 0; i < h->converted_count && i < MOST_REMEMBERED; i++)
        if (h->converted[i] == hash)
            return true;
    return false;
}

static void leave(stomp_session *s, history *h, int64_t delay_ns) {
    h->next_is_plain = false;
    link_hurry(s->link);
    s->leave_ns = clock_monotonic_ns() + delay_ns;
    s->leave_reason =
        "subscribing again, to have ActiveMQ convert a message that came with no body";
}

static stomp_reading read_plain(stomp_session *s, const frame *fr, arrival *a, history *h,
                                uint64_t hash) {
    bool bodiless = !fr->body.len && !frame_get(fr, BYTES("content-length")).ptr &&
                    (!is_from_stomp(a->producer_id) || frame_get(fr, BYTES("transformation")).ptr);
    // Nothing overtakes a message that was passed over.
    if (!bodiless || (s->leave_ns && s->leave_ns <= clock_monotonic_ns()))
        return s->leave_ns ? READ_LATER : READ_DELIVER;
    bool may_convert = wants_maps(s) && !link_text(s->link, "transient");
    if (may_convert && was_converted(h, hash)) {
        leave(s, h, SEARCH_NS);
        return READ_LATER;
    }
    if (may_convert && (hash != h->suspect || !h->suspect_tried)) {
        h->suspect = hash;
        h->suspect_tried = false;
        leave(s, h, 0);
        return READ_LATER;
    }
    if (s->leave_ns)
        leave(s, h, 0);
    if (!wants_maps(s) && !stomp_session_doubts(s, fr))
        return READ_DELIVER;
    return refuse(
        a, BODY_NONE,
        wants_maps(s)
            ? "ActiveMQ could not convert it for STOMP: it is an ObjectMessage of a class "
              "that the broker lacks or distrusts, or the broker lacks XStream and it is a "
              "MapMessage, a StreamMessage or empty"
            : "ActiveMQ sent no body, as it does for a MapMessage, StreamMessage or "
              "ObjectMessage while the connection's maps is false, and for an empty "
              "TextMessage");
}

static stomp_reading read_message(stomp_session *s, const frame *fr, arrival *a,
                                  bytes *destination) {
    (void)destination;
    history *h = link_history();
    uint64_t hash = XXH3_64bits(a->producer_id.ptr, a->producer_id.len);
    bool sized = frame_get(fr, BYTES("content-length")).ptr != NULL;
    a->body_type = sized ? BODY_BYTES : BODY_TEXT;
    if (!sized && java_text_to_utf8(fr->body, &s->body))
        a->body = buffer_bytes(&s->body);
    if (!h->plain && sized)
        return READ_DELIVER;
    return h->plain ? read_plain(s, fr, a, h, hash) : read_converted(s, fr, a, h, hash);
}

const stomp_dialect activemq_dialect = {
    .name = "activemq",
    .signature = "ActiveMQ",
    .selects = true,
    .any_words = ">",
    .final_wildcard_only = true,
    .wildcard_queues = true,
    .own_prefixes = (const char *const[]){"/remote-temp-queue/", "/remote-temp-topic/", NULL},
    .separators = ",?",
    .spell = stomp_spell_prefixed,
    .producer_id_header = "message-id",
    .dedup_header = "_AMQ_DUPL_ID",
    .envelope = (const char *const[]){"transformation", NULL},
    .hopeless = (const char *const[]){"deleted Destination", "temp-queue://", "temp-topic://",
                                      "For input string", "Unsupported message type", NULL},
    .subscribe = subscribe,
    .read = read_message,
    .close = note_end,
};
