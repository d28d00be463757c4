// ActiveMQ Classic. Over STOMP it sends a map or an object with no body, unless it is asked to
// convert them, and then it hangs up at each one that it can't convert, without saying which. So a
// session converts, until one breaks. The next is plain, and looks into messages that have no body:
//
//   on a queue  a second connection browses for that one message, converted.
//   on a topic  nothing can be browsed, but order holds. The first such message that the broken
//               session did not get is the suspect, and the next session converts. If that one also
//               breaks without getting it, the suspect is dead-lettered when it comes again.
#include "adapters/stomp/stomp_dialect.h"
#include "adapters/stomp/stomp_xstream.h"
#include "base/clock.h"

#include <xxhash.h>

// More than the largest prefetch.
#define MOST_REMEMBERED 16384
// How long a plain session looks for a suspect behind the messages that it passes over.
#define SEARCH_NS (1000 * NS_PER_MS)
// Browsing is slow, so a plain session gives way once this many in a row have been converted.
#define MOST_BROWSED 500

#define UNCONVERTED                                                                                \
    "ActiveMQ could not convert it for STOMP: it is an ObjectMessage of a class that the broker "  \
    "lacks or distrusts, or the broker lacks XStream and it is a MapMessage, a StreamMessage or "  \
    "empty"

// A session's state.
typedef struct {
    stomp_client *client; // or NULL
    size_t converted;     // in a row
} browser;

// What outlasts a session. Messages are known by the hashes of their ids.
typedef struct {
    bool plain; // the present session
    bool next_is_plain;
    bool suspect_tried;
    uint64_t suspect;
    size_t converted_count; // what the last converting session got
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
    if (s->state)
        stomp_client_close(((browser *)s->state)->client);
    history *h = s->link->in && s->failed ? link_history() : NULL;
    // A non-durable subscription's messages are gone with it, so there is nothing to look into.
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

static stomp_reading read_converted(stomp_session *s, const frame *fr, arrival *a) {
    bytes form = frame_get(fr, BYTES("transformation"));
    bool map = bytes_equal(form, BYTES("jms-map-xml"));
    bool object = bytes_equal(form, BYTES("jms-object-xml"));
    if (map && xstream_map_to_json(fr->body, &s->body)) {
        a->body = buffer_bytes(&s->body);
        a->body_type = BODY_MAP;
        return READ_DELIVER;
    }
    if (map || object) {
        s->body.len = 0;
        buffer_append(&s->body, fr->body);
        a->body = buffer_bytes(&s->body);
        return refuse(a, map ? BODY_TEXT : BODY_OBJECT,
                      map ? "it is a MapMessage with a value that has no form in JSON; the body "
                            "here is ActiveMQ's XML for it"
                          : "it is an ObjectMessage, which only Java can read; the body here is "
                            "ActiveMQ's XML for it");
    }
    if (!stomp_session_doubts(s, fr) || is_from_stomp(a->producer_id))
        return READ_DELIVER;
    return refuse(a, BODY_NONE,
                  "ActiveMQ sent no body, as it does for a StreamMessage as for an empty "
                  "TextMessage; if producers send no streams, set the connection's acceptEmpty");
}

static stomp_reading leave(stomp_session *s, int64_t delay_ns) {
    link_history()->next_is_plain = false;
    link_hurry(s->link);
    s->leave_ns = clock_monotonic_ns() + delay_ns;
    s->leave_reason = "subscribing again, to have ActiveMQ convert messages that come with no body";
    return READ_LATER;
}

static void ask_for(stomp_session *s, stomp_client *client, const frame *wanted) {
    bytes id = frame_get(wanted, BYTES("message-id"));
    s->scratch.len = 0;
    buffer_append(&s->scratch, BYTES("JMSMessageID = '"));
    for (size_t i = 0; i < id.len; i++)
        buffer_append(&s->scratch, id.ptr[i] == '\'' ? BYTES("''") : (bytes){id.ptr + i, 1});
    buffer_put(&s->scratch, '\'');
    frame_writer w = stomp_client_begin(client, BYTES("SUBSCRIBE"));
    frame_put(w, BYTES("id"), id);
    frame_put(w, BYTES("destination"), frame_get(wanted, BYTES("destination")));
    frame_put(w, BYTES("browser"), BYTES("true"));
    frame_put(w, BYTES("selector"), buffer_bytes(&s->scratch));
    frame_put(w, BYTES("transformation"), BYTES("jms-xml"));
    frame_end(w);
}

// False if the connection broke.
static bool browse(stomp_session *s, stomp_client *client, const frame *wanted, arrival *a,
                   stomp_reading *reading) {
    ask_for(s, client, wanted);
    *reading = READ_LATER;
    frame found;
    fault why;
    while (stomp_session_await(s, client, &found, &why) == FRAME_READY) {
        if (!frame_get(&found, BYTES("browser")).ptr) {
            *reading = read_converted(s, &found, a);
            continue;
        }
        frame_writer w = stomp_client_begin(client, BYTES("UNSUBSCRIBE"));
        frame_put(w, BYTES("id"), frame_get(wanted, BYTES("message-id")));
        frame_end(w);
        if (*reading == READ_LATER)
            *reading = refuse(a, BODY_NONE, "ActiveMQ sent no body, and a browser can't find it");
        return true;
    }
    return *reading != READ_LATER;
}

static stomp_reading read_from_queue(stomp_session *s, const frame *fr, arrival *a) {
    browser *b = s->state = s->state ? s->state : NEW(browser);
    if (b->converted >= MOST_BROWSED)
        return leave(s, 0);
    // Only a new connection's end is the message's doing: an old one may have been idle too long.
    for (bool fresh = false; !fresh;) {
        fault why;
        stomp_reading reading;
        fresh = !b->client;
        if (fresh && !(b->client = stomp_session_dial(s->link, &why)))
            return leave(s, 0);
        if (browse(s, b->client, fr, a, &reading)) {
            b->converted++;
            return reading;
        }
        stomp_client_close(b->client);
        *b = (browser){0};
    }
    return refuse(a, BODY_NONE, UNCONVERTED);
}

static bool was_converted(const history *h, uint64_t hash) {
    for (size_t i = 0; i < h->converted_count && i < MOST_REMEMBERED; i++)
        if (h->converted[i] == hash)
            return true;
    return false;
}

static stomp_reading read_from_topic(stomp_session *s, arrival *a, history *h, uint64_t hash) {
    if (link_text(s->link, "transient"))
        return refuse(a, BODY_NONE, UNCONVERTED);
    if (was_converted(h, hash))
        return leave(s, SEARCH_NS);
    if (hash != h->suspect || !h->suspect_tried) {
        h->suspect = hash;
        h->suspect_tried = false;
        return leave(s, 0);
    }
    if (s->leave_ns)
        leave(s, 0);
    return refuse(a, BODY_NONE, UNCONVERTED);
}

static stomp_reading read_plain(stomp_session *s, const frame *fr, arrival *a, uint64_t hash) {
    bool bodiless = !fr->body.len && a->body_type == BODY_TEXT &&
                    (!is_from_stomp(a->producer_id) || frame_get(fr, BYTES("transformation")).ptr);
    // Nothing overtakes a message that was passed over.
    if (!bodiless || (s->leave_ns && s->leave_ns <= clock_monotonic_ns()))
        return s->leave_ns ? READ_LATER : READ_DELIVER;
    if (wants_maps(s))
        return link_text(s->link, "topic") ? read_from_topic(s, a, link_history(), hash)
                                           : read_from_queue(s, fr, a);
    if (!stomp_session_doubts(s, fr))
        return READ_DELIVER;
    return refuse(
        a, BODY_NONE,
        "ActiveMQ sent no body, as it does for a MapMessage, StreamMessage or "
        "ObjectMessage while the connection's maps is false, and for an empty TextMessage");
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
    if (h->plain)
        return read_plain(s, fr, a, hash);
    if (sized)
        return READ_DELIVER;
    if (hash == h->suspect)
        h->suspect = 0;
    h->converted[h->converted_count++ % MOST_REMEMBERED] = hash;
    return read_converted(s, fr, a);
}

const stomp_dialect activemq_dialect = {
    .name = "activemq",
    .signature = "ActiveMQ",
    .selects = true,
    .nuls_in_text = true,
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
