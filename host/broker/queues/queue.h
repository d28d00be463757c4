// A queue, a subscription or a topic. A topic holds no messages, only a policy and counts.
//
// The database is the truth, and memory holds only what is in use: a claim is resident while it is
// uncommitted, has a message in flight, or is being read.
//
//   queue --* claim --1 segment     a claim's key:     | lane | position |
//                                   a message's place: | lane | position | slot |
//
// Places sort in delivery order. Lanes 0 to 9 hold priorities 9 to 0; lanes 10 to 19 hold the same
// while they are delayed. A message keeps its place through every retry.
#pragma once

#include "base/hash_table.h"
#include "broker/parts.h"
#include "broker/queues/segment.h"
#include "message/destination.h"
#include "selector/selector.h"

#define LANE_COUNT PRIORITY_COUNT
#define LANE_SHIFT 52
#define SLOT_BITS 6
#define POSITION_MASK ((INT64_C(1) << LANE_SHIFT) - 1)
#define LANE_START(lane) ((int64_t)(lane) << LANE_SHIFT)
#define LANE_OF(key) ((int)((key) >> LANE_SHIFT))
#define PLACE(key, slot) ((key) << SLOT_BITS | (slot))
#define KEY_OF(place) ((place) >> SLOT_BITS)
#define SLOT_OF(place) ((unsigned)((place) & (SEGMENT_SLOTS - 1)))

typedef struct queue queue;
typedef struct claim claim;

typedef struct {
    uint64_t hash; // the key that the subscription's selector requires
    queue *subscription;
} indexed_subscription;

// The subscriptions that match a topic's name.
typedef struct {
    uint64_t version; // the catalog's when this was built
    ARRAY(queue *) plain;
    bytes property; // what `indexed` is indexed on
    ARRAY(indexed_subscription) indexed;
} audience;

// A read of the queue's claims that is going on without the lock.
typedef struct claim_search {
    int64_t first, end;
    int64_t lowest_changed; // the first key in that range whose row it may see out of date
    struct claim_search *next;
} claim_search;

// Since the host started.
typedef struct {
    uint64_t enqueued, acknowledged, failed, dead_lettered, duplicates;
} queue_tally;

struct queue {
    // The catalog's.
    broker *broker;
    int64_t id;
    char *name;
    size_t name_length;
    destination_kind kind;
    bool ephemeral; // it is dropped with its last consumer, or at the next start
    bool dropped;
    unsigned pins; // it is not freed while somebody who has let go of the lock still needs it
    uint64_t max_depth;
    char *expiry_queue;
    char *topic, *selector_text; // these three are a subscription's
    selector *selector;
    audience audience;
    UT_hash_handle by_name, by_id;

    // Its claims.
    ARRAY(claim *) claims; // resident, in order
    claim_search *searches;
    int64_t last_position;
    int64_t last_stored[LANE_COUNT]; // no stored claim of the lane has a higher key
    // What the next arrival may join, by lane, and one for delayed messages.
    segment *open[LANE_COUNT + 1];
    claim *tails[LANE_COUNT + 1];

    // Its counts, and its row.
    queue_counts saved, saving; // on disk; and as the commit in progress leaves them
    bool dirty, in_commit;      // the next commit looks at it; the one in progress does
    bool has_row, writing_row;
    bool row_changed; // its row is to be written even if the counts are the same
    int64_t fresh;    // messages that no commit has stored or finished
    int64_t reserved; // room promised to handlers' sends
    int64_t unwanted; // not yet counted on disk
    queue_tally tally;
    int64_t last_failed; // the place of the message that did, which may have gone since

    struct outlet *outlet; // delivery's side of it, once it has needed one
    bool has_steps;        // some of its messages may have results of ctx:step
};

typedef ARRAY(queue *) queue_list;

static inline bytes queue_name(const queue *q) {
    return (bytes){q->name, q->name_length};
}

static inline int64_t queue_depth(const queue *q) {
    return q->saved.depth + q->fresh;
}

// Never 0. Names of different kinds that share a table are seeded apart.
static inline int64_t name_hash(bytes name, uint64_t seed) {
    return (int64_t)(XXH3_64bits_withSeed(name.ptr, name.len, seed) | 1);
}
