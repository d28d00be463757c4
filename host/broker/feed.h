// A feed lends the broker messages that an outside system still owns. They wait in an inbound queue
// and are consumed, retried and dead-lettered like any others, but a restart forgets them. Each
// one's identity is recorded in the commit that finishes it.
#pragma once

#include "broker/broker.h"

typedef struct feed feed;

// The bytes of a lent message's FIELD_SOURCE.
typedef struct {
    uint64_t token;    // the adapter's, handed back when the message is finished
    uint64_t attempts; // deliveries that were used up elsewhere
    uint64_t
        defective;   // nonzero to dead-letter it, with its deadLetterReason property as the reason
    uint64_t lender; // feed_lend fills this in
} feed_source;

typedef enum {
    FEED_FINISHED, // committed, dead-lettered or a known duplicate: acknowledge it outside
    FEED_REFUSED,  // the broker has let go of it: have the outside system send it again
} feed_result;

// `queue` starts with INBOUND_PREFIX. `done` is a broker callback, called once for each message.
feed *feed_open(broker *b, const char *queue, void (*done)(void *user, uint64_t token, feed_result),
                void *user);
// Before the first feed_lend. `spent` is a broker callback, called just before `done` for a message
// that is let go of after attempts have failed here.
void feed_report_attempts(feed *f, void (*spent)(void *user, uint64_t token, unsigned attempts));
// Takes the messages, which have FIELD_SOURCE. Those with a FIELD_IDENTITY that this queue has
// finished within the dedup window are not delivered again.
void feed_lend(feed *f, message **messages, size_t count);
// Lets go of every lent message that is not in flight, with FEED_REFUSED. Waits for a commit.
void feed_recall(feed *f);
// About how many lent messages await a retry, or wait in a group behind one.
size_t feed_set_aside(feed *f);
// `done` is not called after this returns, and what is still waiting is forgotten.
void feed_close(feed *f);
