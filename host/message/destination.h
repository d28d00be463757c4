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

// Turns any accepted spelling into the canonical one, which points into `text` or `scratch`.
// A bare name is a queue. `pattern` admits topic wildcards.
bool destination_parse(bytes text, bool pattern, char scratch[DESTINATION_SIZE], bytes *canonical,
                       fault *f);
bool destination_read_prefix(bytes *text, destination_kind *kind);
// What is wrong with a name that has no prefix, as in "has no name"; or NULL.
const char *destination_name_error(bytes name, bool wildcards);
destination_kind destination_kind_of(bytes canonical);
bytes destination_prefix(destination_kind kind);
// What follows the prefix.
bytes destination_name(bytes canonical);
// The first `#` that is a whole word, and so a wildcard; or NULL.
const char *destination_find_hash(bytes pattern);
// Matches names without their prefixes: `*` is one word and `#` any number, split on dots.
bool destination_matches(bytes pattern, bytes name);
