// Delivery's data. A queue's outlet is its side that faces consumers.
//
//   queue --1 outlet --* cursor --* consumer --* flight --1 claim
#pragma once

#include "broker/delivery/siding.h"
#include "broker/queues/claim.h"

typedef struct batch batch;
typedef struct batcher batcher;
typedef struct consumer consumer;
typedef struct cursor cursor;
typedef struct flight flight;
typedef struct gate gate;

// Slots of one claim that a cursor has yet to look at.
typedef struct {
    int64_t key;
    uint64_t slots;
    claim *claim; // pinned, once the cursor has got to it
} offer;

typedef ARRAY(offer) offer_list;

// A position in a queue, which the consumers with the same selector share.
struct cursor {
    queue *queue;
    int64_t id; // owns the scratch sets of the messages that it has parked, by group
    char *selector_text;
    selector *selector;
    bool remote;
    int64_t next[LANE_COUNT]; // the first key that it has not reached
    unsigned unread;          // a bit for each lane that may have claims from there on
    offer_list offers;        // behind `next`, in order
    offer_list deferred;      // retries that have let a new message go first, by lane and then turn
    bool retry_went_last;
    bool loading; // one of its consumers is reading for it, without the lock
    size_t parked;
    // A cursor with a siding has one consumer.
    siding *siding;
    claim *visited;            // pinned: where it last took a message of the siding from
    ARRAY(int64_t) released;   // keys that a retry has stopped holding
    unsigned offered, decoded; // the messages of the last claim that it read; those decoded since
    consumer *consumers;       // the one served longest ago first
    size_t armed;              // how many of them wait for `ready`
    cursor *prev, *sibling;
};

// A queue that a consumer's sends have filled, and the destination whose maxDepth it is past.
typedef struct {
    int64_t queue, destination;
} overflow;

struct consumer {
    broker *broker;
    cursor *cursor;
    char *name, *dead_letter_queue;
    retry_policy retry;
    int64_t holder;   // the hash that names a strict one, or 0
    int64_t identity; // the same hash, for any consumer
    gate *gate;       // or NULL
    batcher *batcher; // or NULL
    bool (*is_for_batch)(const batch *b, const claim *c, unsigned slot); // for its cursor to ask
    bool copies;  // it may keep scattered messages for long, so they pin no segments
    bool retired; // it takes no more, and only settles what it has
    bool shared, armed;
    void (*ready)(void *user);
    void *user;
    ARRAY(overflow) overflows;
    consumer *prev, *next;
};

// A dead letter that its lender has yet to store, and the group or strict consumer that waits for
// that.
typedef struct {
    uint64_t token;
    int64_t group, holder, place;
} awaited_letter;

// An outside system whose messages wait in an inbound queue. loan.h describes its callbacks.
typedef struct lender {
    uint64_t id;
    void (*done)(void *user, uint64_t token, loan_result result);
    void (*spent)(void *user, uint64_t token, unsigned attempts);
    void (*retrying)(void *user, uint64_t token, unsigned attempts);
    void (*dead)(void *user, uint64_t token, message *letter);
    void *user;
    ARRAY(awaited_letter) awaited;
    struct lender *next;
} lender;

// The count of messages that no selector wants, as far as it has got.
typedef struct {
    bool asked;
    int64_t count;
    int64_t next[LANE_COUNT];
} unmatched_tally;

typedef struct outlet {
    cursor *cursors;
    flight *busy_groups, *active_identities;
    int64_t in_flight;
    int64_t gathered; // flights that wait in batches, and do not count as in flight
    uint64_t last_train;
    // Nothing is taken while a loan is handed back, or retries with no delay await their commit.
    size_t holdups;
    lender *lenders;
    unmatched_tally unmatched;
    uint64_t visited; // by the last search for a cycle of full queues
} outlet;

static inline outlet *outlet_of(queue *q) {
    return q->outlet ? q->outlet : (q->outlet = NEW(outlet));
}

static inline cursor *outlet_cursors(const queue *q) {
    return q->outlet ? q->outlet->cursors : NULL;
}

static inline int64_t group_hash(const message *m) {
    return message_has(m, FIELD_GROUP_ID) ? name_hash(message_field(m, FIELD_GROUP_ID), 0) : 0;
}

// What the next commit does with a settled message.
typedef enum {
    FATE_ACKNOWLEDGE,
    FATE_DEAD_LETTER,
    FATE_EXPIRE,
    FATE_DAMAGED,
    FATE_REMOVE,    // purged, or moved elsewhere
    FATE_DUPLICATE, // lent, and already finished
    FATE_FORGET,    // lent, and not ours any more
    FATE_RETRY,
} fate;

// What a flight has to do with its consumer's gate.
typedef struct {
    int64_t key;
    int64_t started_ns; // these two are for the rate
    uint16_t start;
    bool entered, probe;
} ticket;

// A message from the moment it is taken until its settlement is committed or undone.
struct flight {
    delivery delivery;
    claim *claim;
    unsigned slot;
    message *copy;       // what `delivery` points at, if it does not pin the claim's segment
    consumer *consumer;  // until it is settled; NULL when the broker itself took the message
    int64_t group;       // the hash of its group, or 0
    int64_t holder;      // its consumer's, or its key if that is strict
    uint64_t undo_count; // how often work had been undone when it was taken
    uint64_t train;      // shared by those that consumer_take_after has joined, or 0
    // Those of its group that are in flight, in order. The first is in outlet.busy_groups.
    flight *ahead, *behind;
    bool busy;          // it is in that list
    bool active;        // it is in outlet.active_identities
    bool follows;       // its order rests on earlier work that may not be committed
    bool pins_remotely; // it counts in its claim's `remote_pins`
    bool wrote;         // its handler ran SQL in the open transaction
    ticket ticket;
    batch *batch; // or NULL
    // From the settlement on.
    fate fate;
    bool returning; // it is retried with no delay
    unsigned attempts;
    int64_t due_ms;
    char *error;
    message *letter; // its dead letter, if that goes to its lender
    flight *next;
    UT_hash_handle by_group, by_identity;
};

#define FLIGHT_OF(d) CONTAINER_OF(d, flight, delivery)
