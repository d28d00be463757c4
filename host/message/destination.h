// Destination names. The canonical forms are /queue/NAME, /topic/NAME and /temp-queue/NAME.
#pragma once

#include "base/bytes.h"
#include "base/fault.h"

#define DESTINATION_NAME_MAX 255
// Room for any canonical name and its NUL, the host's own included.
#define DESTINATION_SIZE 320

#define QUEUE_PREFIX "/queue/"
#define TOPIC_PREFIX "/topic/"
#define TEMPORARY_PREFIX "/temp-queue/"
// The default dead-letter queue of a destination is this, and the destination's name.
#define DEAD_LETTER_PREFIX QUEUE_PREFIX "DLQ."
// The host's own queues, which no producer can name.
#define SUBSCRIPTION_PREFIX "/subscription/"
#define INBOUND_PREFIX "/inbound/"
#define OUTBOUND_PREFIX "/outbound/"

typedef enum {
    DESTINATION_QUEUE,
    DESTINATION_TOPIC,
    DESTINATION_TEMPORARY,
    DESTINATION_SUBSCRIPTION,
    DESTINATION_INBOUND,  // what an adapter has fetched for a listener
    DESTINATION_OUTBOUND, // what waits to be forwarded to a connection
} destination_kind;

typedef struct {
    destination_kind kind;
    bool stated; // if not, it is a queue unless something else says otherwise
    bytes name;
} destination_spelling;

// Where a consumer reads from. Some brokers spell a topic's subscription as a destination.
typedef struct {
    char canonical[DESTINATION_SIZE];
    char subscription[DESTINATION_SIZE]; // shared and durable; or empty
} destination_source;

// Takes off a STOMP, JNDI or URI prefix. False for a prefix that means nothing.
bool destination_read(bytes text, destination_spelling *out);
// Turns any accepted spelling into the canonical one, which points into `text` or `scratch`.
// A bare name is a queue. `pattern` admits topic wildcards. Other brokers' forms are translated, or
// refused by name.
bool destination_parse(bytes text, bool pattern, char scratch[DESTINATION_SIZE], bytes *canonical,
                       fault *f);
// The same for a name on an outside broker, to which it leaves all that follows the prefix.
bool destination_parse_outside(bytes text, bool pattern, char scratch[DESTINATION_SIZE],
                               bytes *canonical, fault *f);
// The same for a pattern of queues or topics that a user may reach.
bool destination_parse_grant(bytes text, char scratch[DESTINATION_SIZE], bytes *canonical,
                             fault *f);
// A spelling that states no kind is of the kind `usual`.
bool destination_parse_source(bytes text, destination_kind usual, destination_source *out,
                              fault *f);
// Reads Artemis's ANYCAST or MULTICAST, in any letter case.
bool destination_read_routing(bytes text, destination_kind *kind);

// What is wrong with a name that has no prefix, as in "has no name"; or NULL.
const char *destination_name_error(bytes name, bool wildcards);
destination_kind destination_kind_of(bytes canonical);
bytes destination_prefix(destination_kind kind);
// What follows the prefix.
bytes destination_name(bytes canonical);
// Takes the next word off a dotted name, which is absent after its last word.
bytes destination_next_word(bytes *name);
// The first `#` that is a whole word, and so a wildcard; or NULL.
const char *destination_find_hash(bytes pattern);
// Matches names without their prefixes: `*` is one word and `#` any number, split on dots.
bool destination_matches(bytes pattern, bytes name);
