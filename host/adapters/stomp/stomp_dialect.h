// What STOMP leaves to each broker. stomp.c speaks the protocol, and asks a dialect for the rest.
#pragma once

#include "adapters/inbound.h"
#include "message/destination.h"
#include "protocols/stomp/stomp_client.h"

typedef struct stomp_dialect stomp_dialect;

// A destination as one broker spells it.
typedef struct {
    buffer text;
    destination_kind kind; // a queue, a topic or a temporary queue, unless it is `foreign`
    bool foreign;          // a form of the broker's own, which is passed on as it is
    buffer pattern;        // if not empty, `text` matches more topics than this, which is wanted
} stomp_address;

typedef struct {
    adapter_link *link;
    stomp_client *client;
    const stomp_dialect *dialect;
    stomp_address address; // what is subscribed to, or where the message in hand goes
    size_t prefetch;       // how many messages surely fit in one subscription's window
    bool answered, failed; // a frame has come since CONNECTED; the connection has broken
    int64_t opened_ns;
    int64_t leave_ns; // if set, the dialect wants a new session at this time
    const char *leave_reason;
    void *state; // the dialect's, freed with the session
    buffer scratch, body;
} stomp_session;

// What a dialect makes of a MESSAGE frame.
typedef enum {
    READ_DELIVER,
    READ_REFUSE, // deliver it, and answer with NACK, on which the broker keeps the original
    READ_LATER,  // leave it to the next session
} stomp_reading;

// Each list ends in NULL. Whatever is left out means plain STOMP.
struct stomp_dialect {
    const char *name;      // in the connection's `broker`
    const char *signature; // in the `server` header
    bool selects;          // it applies selectors, where others would ignore them
    bool nuls_in_text;     // see stomp_client_allow_nuls

    // Destinations. With no `any_words` they are passed on, in the local store's spelling.
    const char *any_words;           // its wildcard for any number of words
    bool final_wildcard_only;        // which may only end a pattern
    bool wildcard_queues;            // a subscription may name several queues with it, or with *
    const char *const *own_prefixes; // of the forms that it has besides /queue/ and /topic/
    const char *separators;          // each ends a name, so no pattern can hold one
    bool (*spell)(destination_kind kind, bytes name, buffer *out); // false if it has no such kind

    // Headers.
    const char *producer_id_header; // what a producer calls its message
    const char *dedup_header;       // carries a send's dedup id
    const char *group_header;       // what JMSXGroupID arrives as
    bool timestamps_in_seconds;
    bool strict_reply_to;        // it hangs up over a reply-to that is no destination
    const char *const *envelope; // they describe a delivery, and are no part of the message
    const char *const *steering; // a property of such a name would act as a setting, so isn't sent
    const char *const *hopeless; // words of an ERROR that sending again would only repeat
    size_t usual_frame_limit;    // by default, it hangs up without a word at a larger frame

    // Fails if the broker would accept the subscription, and not keep to it.
    bool (*check_subscription)(stomp_session *s, fault *f);
    // Adds to a SUBSCRIBE frame. Required.
    void (*subscribe)(stomp_session *s, frame_writer w);
    // The same on each delivery of a message, and on no other's. By default, the producer's id.
    bytes (*identify)(const frame *fr);
    // Amends an arrival, and the destination that its handler sees.
    stomp_reading (*read)(stomp_session *s, const frame *fr, arrival *a, bytes *destination);
    // Runs once `address` is set. Fails if the broker would confirm the message and drop it.
    bool (*prepare_send)(stomp_session *s, fault *f);
    // Adds to a SEND frame, ahead of the message's headers.
    void (*send)(stomp_session *s, frame_writer w, const departure *d);
    // Rewrites an address for a reply-to header.
    void (*reply_to)(stomp_address *a, bytes written);
    void (*close)(stomp_session *s);
};

extern const stomp_dialect activemq_dialect, artemis_dialect, rabbitmq_dialect;

// The dialect that the connection names, or else that of the `server` header.
const stomp_dialect *stomp_dialect_choose(const char *name, const char *server);
// Whether a list, which may be NULL, holds the text.
bool stomp_listed(const char *const *list, bytes text);
// Translates any spelling that the local store accepts, and passes on the broker's own.
bool stomp_address_set(stomp_address *a, const stomp_dialect *d, bytes text, bool subscribing,
                       fault *f);
// A dialect's `spell`, for a broker that has the local store's prefixes.
bool stomp_spell_prefixed(destination_kind kind, bytes name, buffer *out);
void stomp_address_free(stomp_address *a);

// For dialects.

// Opens another connection like the session's.
stomp_client *stomp_session_dial(const adapter_link *l, fault *f);
// The next frame on such a connection. If none comes for some seconds, that is FRAME_BAD too.
frame_status stomp_session_await(stomp_session *s, stomp_client *client, frame *out, fault *f);
// Waits until every send before the one in hand is confirmed.
bool stomp_session_settle(stomp_session *s, fault *f);
// The name of the link's durable subscription, or an absent string if it has none. If `marked`, it
// differs for each destination and selector. It lasts until the session's `scratch` is used again.
bytes stomp_session_durable_name(stomp_session *s, bool marked);
// Whether a frame with no body may stand for one that STOMP could not carry.
bool stomp_session_doubts(const stomp_session *s, const frame *fr);
