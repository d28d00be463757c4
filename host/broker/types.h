// What the broker's parts and its users pass to each other.
#pragma once

#include "base/buffer.h"
#include "base/fault.h"
#include "base/memory.h"
#include "message/message.h"

typedef struct broker broker;
typedef struct store store;

// Where a message is in its queue. queues/claim.c has the table of moves between them.
typedef enum {
    STATE_WAITING,
    STATE_DELAYED,
    STATE_RETRYING,  // it waits for a retry to fall due
    STATE_IN_FLIGHT, // somebody has taken it
    STATE_SETTLED,   // its fate is decided, and awaits a commit
    STATE_FINISHING, // the commit in progress removes it
    STATE_ABSENT,
} message_state;

// Work on a body that another thread can do ahead of time, so that the consumer need not. It
// appends its result to `out`, or nothing; `scratch` is its own between calls.
typedef void body_preparer(bytes body, buffer *scratch, buffer *out);

// A message in flight to a consumer. It and its message live until it is settled.
typedef struct delivery {
    const message *message;
    unsigned count;   // which delivery this is, from 1
    int64_t queue;    // with the message's id, names this delivery across restarts
    int64_t position; // in that queue. It is shared with neighbours, and new if the message rejoins
    bool redelivered; // an earlier attempt was made, or a consumer saw it and gave it back
    bool alone;       // it may undo its neighbours' work, so call broker_commit before handling it
    bool decoded;     // the consumer sets it if it has a use for `prepared`
    void *prepared;   // what the body_preparer made of its body, or NULL
    // The next of its batch, or NULL. A batch is settled through its first, with one verdict.
    struct delivery *companion;
    char *rejection; // the consumer sets it to dead-letter one of a batch; the broker frees it
} delivery;

// How many messages it stands for, less those that have been rejected.
static inline size_t delivery_count_kept(const delivery *d) {
    size_t count = 0;
    for (; d; d = d->companion)
        count += !d->rejection;
    return count;
}

typedef enum {
    OUTCOME_ACKNOWLEDGED,
    OUTCOME_FAILED,   // costs an attempt: retried after the back-off, or dead-lettered
    OUTCOME_REJECTED, // dead-lettered at once
    OUTCOME_SNOOZED,  // redelivered after `delay_ms`, costing no attempt
    OUTCOME_RETURNED, // back in its place at once, as if it had never been taken
    OUTCOME_DROPPED,  // its consumer vanished: costs an attempt, but there is no back-off
} outcome;

typedef struct {
    outcome outcome;
    bytes reason, trace; // copied
    int64_t delay_ms;
    bool seen; // with OUTCOME_RETURNED: its consumer may have acted on it, so it is `redelivered`
    bool backs_off; // with OUTCOME_SNOOZED: the listener, or the message's key, waits as long
    bool split; // with OUTCOME_FAILED, a batch comes back a message at a time, and pays no attempt
} verdict;

// The reasons of messages that wait without having failed.
#define SNOOZE_REASON "snoozed"
#define BACK_OFF_REASON "backed off"

typedef struct {
    unsigned max_deliveries;
    int64_t delay_ms, max_delay_ms;
    double multiplier;
} retry_policy;

typedef struct {
    size_t size;     // 0 for a consumer that takes single messages
    int64_t wait_ms; // how long the oldest may wait for the batch to fill
    const char *key; // a property, of which a batch holds one value; or NULL
} batch_policy;

#define RETRY_DEFAULTS ((retry_policy){15, 1000, 600000, 2})

// What may keep a listener from starting a call. Each part is zero for none.
typedef struct {
    double rate_calls; // in each period
    int64_t rate_period_ms;
    unsigned rate_burst;
    const char *key; // a property. The rate and back-offs then apply to each of its values
    unsigned calls_per_key;
    unsigned breaker_failures;
    int64_t breaker_pause_ms;
} limit_policy;

typedef enum {
    HOLD_BACK_OFF,
    HOLD_BREAKER,
    HOLD_RATE,
    HOLD_CALLS_PER_KEY,
    HOLD_FULL_DESTINATION,
    HOLD_STALL,
} hold_reason;

// One reason why a listener, or some of its keys, gets no message now.
typedef struct {
    hold_reason reason;
    int64_t until_ms;       // on the steady clock; 0 if that is not known
    size_t keys;            // 0 if it holds the whole listener
    char *consumer, *cause; // status.h fills these in
} hold_status;

typedef ARRAY(hold_status) hold_list;

// Only a commit can make one. Whatever answers a producer says yes only with one in hand, so no
// empty fault, zeroed struct or forgotten branch can read as success.
typedef struct commit_proof commit_proof;

// Embed this in whatever waits for a commit. One of the two is called, once.
typedef struct confirm {
    void (*committed)(struct confirm *self, const commit_proof *proof);
    // None of the work happened, and its settled deliveries will come again.
    void (*refused)(struct confirm *self, const fault *why);
    struct confirm *next; // the broker's
} confirm;

typedef struct {
    bytes key, value; // an absent value deletes the key
} keyed_value;

typedef struct {
    const char *destination;  // canonical. A topic's policy applies to its subscriptions
    uint64_t max_depth;       // 0 for no limit
    const char *expiry_queue; // canonical, or NULL
} destination_policy;

// The bytes of a lent message's FIELD_SOURCE.
typedef struct {
    uint64_t token;     // the adapter's, handed back when the message is finished
    uint64_t attempts;  // deliveries that were used up elsewhere
    uint64_t defective; // nonzero to dead-letter it, for the reason in its deadLetterReason
    uint64_t lender;    // loan_lend fills this in
} loan_source;

// What holds the listener of an inbound queue.
typedef struct {
    size_t by_key;            // messages that wait under held keys
    int64_t stopped_until_ms; // on the steady clock, by a back-off or its breaker; or 0
    bool probes;              // it is the breaker alone, which then needs a message
} loan_holds;

typedef enum {
    LOAN_FINISHED, // committed, dead-lettered or a known duplicate: acknowledge it outside
    LOAN_REFUSED,  // the broker has let go of it: have the outside system send it again
} loan_result;
