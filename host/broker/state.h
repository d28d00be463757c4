// The broker's data, for the broker's own files. `broker.lock` guards all of it unless noted, and
// the functions in this folder's private headers expect it held. The writer is taken before the
// lock, never under it.
//
// The database is the truth, and memory holds only what is in use: a run is resident while it is
// uncommitted, has a message in flight, or is being read.
//
//   queue --* run --1 segment      a run's key:       | lane | position |
//     |--* view --* consumer       a message's place: | lane | position | slot |
//
// Places sort in delivery order. Lanes 0 to 9 hold priorities 9 to 0; lanes 10 to 19 hold the same
// while they are delayed. A message keeps its place through every retry.
#pragma once

#include "base/memory.h"
#include "broker/consumer.h"
#include "broker/feed.h"
#include "broker/scout.h"
#include "broker/segment.h"
#include "message/destination.h"
#include "message/draft.h"
#include "selector/selector.h"
#include "store/dedup.h"
#include "store/ledger.h"
#include "store/scratch.h"

#include <pthread.h>

#define XXH_INLINE_ALL
#include <xxhash.h>
#define HASH_FUNCTION(key, length, hash) ((hash) = (unsigned)XXH3_64bits(key, length))
#include <uthash.h>
#include <utlist.h>

#define LANE_COUNT PRIORITY_COUNT
#define LANE_SHIFT 52
#define SLOT_BITS 6
#define POSITION_MASK ((INT64_C(1) << LANE_SHIFT) - 1)
#define LANE_START(lane) ((int64_t)(lane) << LANE_SHIFT)
#define LANE_OF(key) ((int)((key) >> LANE_SHIFT))
#define PLACE(key, slot) ((key) << SLOT_BITS | (slot))
#define KEY_OF(place) ((place) >> SLOT_BITS)
#define SLOT_OF(place) ((unsigned)((place) & (SEGMENT_SLOTS - 1)))
#define BIT(slot) (UINT64_C(1) << (slot))
#define ALL_SLOTS UINT64_MAX
#define FIRST_SLOT(bits) ((unsigned)__builtin_ctzll(bits))

typedef struct queue queue;
typedef struct view view;

// What a message's retry row says.
typedef struct {
    unsigned attempts;
    int64_t group, holder;
} retry_note;

typedef enum { RUN_FRESH, RUN_WRITING, RUN_STORED, RUN_VOID } run_state;

typedef struct {
    queue *queue;
    int64_t key, due_ms;
    segment *segment;
    run_state state;
    unsigned pins;
    // Sets of slots. Each of the others is a subset of `present`.
    uint64_t present;    // not finished by a commit
    uint64_t taken;      // in flight, or settled but not committed
    uint64_t waiting;    // awaiting a retry
    uint64_t finishing;  // finished by the commit in progress
    uint64_t noted;      // having a retry row
    retry_note *notes;   // by slot, once any is noted
    uint64_t identified; // the slots that run_identity has worked out
    dedup_entry *identities;
} run;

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

// A message from the moment it is taken until its settlement is committed or undone.
typedef struct flight {
    delivery delivery;
    run *run;
    unsigned slot;
    consumer *consumer;  // until it is settled; NULL when the broker itself took the message
    int64_t group;       // the hash of its group, or 0
    int64_t holder;      // the hash of its strict consumer, or 0
    uint64_t undo_count; // the broker's, when it was taken
    bool busy;           // it is in queue.busy_groups
    bool active;         // it is in queue.active_identities
    bool follows;        // its order rests on earlier work that may not be committed
    bool wrote;          // its handler ran SQL in the open transaction
    // From the settlement on.
    fate fate;
    bool returning; // it is retried with no delay
    unsigned attempts;
    int64_t due_ms;
    char *error;
    struct flight *next;
    UT_hash_handle by_group, by_identity;
} flight;

// Slots of one run that a view has yet to look at.
typedef struct {
    int64_t key;
    uint64_t slots;
    run *run; // pinned, once the view has got to it
} lead;

// A cursor over a queue, which the consumers with the same selector share.
struct view {
    queue *queue;
    int64_t id; // owns the scratch sets of the messages that it passed over, by group
    char *selector_text;
    selector *selector;
    bool remote;
    int64_t next[LANE_COUNT]; // the first key that it has not reached
    unsigned unread;          // a bit for each lane that may have runs from there on
    ARRAY(lead) leads;        // behind `next`, in order
    size_t parked;
    unsigned offered, decoded; // the messages of the last run that it read; those decoded since
    consumer *consumers;       // the one served longest ago first
    size_t armed;              // how many of them wait for `ready`
    view *prev, *sibling;
};

struct consumer {
    broker *broker;
    view *view;
    char *name, *dead_letter_queue;
    retry_policy retry;
    int64_t holder;
    bool shared, armed;
    void (*ready)(void *user);
    void *user;
    consumer *prev, *next;
};

struct feed {
    broker *broker;
    queue *queue;
    uint64_t lender;
    void (*done)(void *user, uint64_t token, feed_result result);
    void (*spent)(void *user, uint64_t token, unsigned attempts);
    void *user;
};

// The count of messages that no selector wants, as far as it has got.
typedef struct {
    bool asked;
    int64_t unmatched;
    int64_t next[LANE_COUNT];
} census;

typedef struct {
    uint64_t hash; // the key that the subscription's selector requires
    queue *subscription;
} indexed_subscription;

// The subscriptions that match a topic's name.
typedef struct {
    uint64_t version; // the broker's subscription_version when this was built
    ARRAY(queue *) plain;
    bytes property; // what `indexed` is indexed on
    ARRAY(indexed_subscription) indexed;
} audience;

// A queue, a subscription or a topic. A topic holds no messages, only a policy and counts.
struct queue {
    broker *broker;
    int64_t id; // negated, it owns the scratch sets of the retries that hold something back
    char *name;
    size_t name_length;
    destination_kind kind;
    bool ephemeral; // it is dropped with its last consumer, or at the next start
    bool dropped;
    uint64_t max_depth;
    char *expiry_queue;
    char *topic, *selector_text; // these three are a subscription's
    selector *selector;
    audience audience;

    ARRAY(run *) runs; // resident, in order
    int64_t last_position;
    int64_t last_stored[LANE_COUNT]; // no stored run of the lane has a higher key
    // What the next arrival may join, by lane, and one for delayed messages.
    segment *open[LANE_COUNT + 1];
    run *tails[LANE_COUNT + 1];
    view *views;
    feed *feed;
    flight *busy_groups, *active_identities;
    size_t holdups; // nothing is taken during a recall, or while retries with no delay await their
                    // commit
    census census;

    ledger_counts saved, saving; // on disk; and as the commit in progress leaves them
    bool dirty, in_commit;       // it is in broker.dirty; in plan.queues
    bool has_row, writing_row;
    bool row_changed; // its row is to be written even if the counts are the same
    int64_t fresh;    // messages that no commit has stored or finished
    int64_t reserved; // room promised to handlers' sends
    int64_t unwanted; // not yet counted on disk
    int64_t in_flight;
    uint64_t enqueued, acknowledged, failed, dead_lettered, duplicates;
    char *last_error;
    UT_hash_handle by_name, by_id;
};

// A message that a settlement sends. It is routed by the commit, since it may yet be undone.
typedef struct {
    message *message;
    const flight *cause;
    bool copy; // a dead letter or a retried one, which dedup lets through
} output;

// What one commit makes durable.
typedef struct {
    flight *settled, *last_settled;
    ARRAY(output) outputs;
    ARRAY(run *) runs;
    ARRAY(segment *) segments;
    confirm *confirms, *last_confirm;
} batch;

// A delayed run that joins its lane.
typedef struct {
    queue *queue;
    int64_t key, new_key, expires_ms;
} promotion;

// The rows of the commit in progress. It belongs to whoever holds the writer.
typedef struct {
    ARRAY(run *) changed;    // stored runs that lose messages
    ARRAY(segment *) shrunk; // stored segments that are written again, without what is finished
    ARRAY(ledger_run) runs;
    ARRAY(ledger_retry) retries;    // one with negative attempts is deleted
    ARRAY(ledger_queue) queue_rows; // these own their strings
    ARRAY(queue *) queues;
    ARRAY(promotion) promotions;
    queue *erasing;
    bool promoting, erased;
    buffer slots, messages; // of the segment being written
} plan;

struct commit_proof {
    char unused;
};

typedef struct {
    int64_t id; // the hash of its name
    int64_t used_bytes;
    UT_hash_handle hh;
} quota;

struct broker {
    pthread_mutex_t lock;
    store *store;
    ledger *ledger;
    scout *scout;
    dedup *dedup;
    scratch *scratch;
    draft draft;
    buffer text;
    flight *spare_flights;
    size_t spare_flight_count;
    uint64_t random;

    queue *by_name, *by_id;
    queue *last_found;
    ARRAY(queue *) subscriptions, dropped, dirty, targets, counting;
    uint64_t subscription_version;
    size_t topic_count;
    bool bounded; // some destination has a maxDepth
    int64_t last_queue_id, last_view_id, last_segment_id;
    segment *open_topics[LANE_COUNT + 1];

    batch open, writing;
    plan plan;
    size_t fresh_bytes;
    quota *quotas;
    prescan_gauge gauge;
    uint64_t undo_count;
    size_t careful_countdown; // takes until the one that is handled alone

    // Read without the lock.
    _Atomic int64_t pending_since_ns; // 0 while nothing awaits a commit
    _Atomic int64_t handlers_turn_ns; // until then, a promised commit is not overdue
    atomic_bool promised;
    atomic_bool awaited; // somebody waits for the next commit
    atomic_bool congested;
    _Atomic int64_t found_full_ns; // when a write last failed for want of space, or 0

    int64_t due_ms[TIMER_COUNT];
    int64_t horizon_ms;    // every retry due by then has been released
    int64_t next_sweep_ms; // expired messages are not looked for before then
    int64_t stalled_until_ns, store_first_until_ns;
    uint64_t disk_reserve_bytes;
    atomic_bool disk_low;
    bool beyond_repair; // the database is damaged in a way that a restart does not mend
    fault stall_cause;  // of the latest stall, and never cleared
    bool failing;       // nothing has been stored or finished since that stall began

    pthread_t keeper;
    pthread_cond_t keeper_wake;
    bool keeper_started, keeper_ticking, closing;
};

static inline void broker_lock(broker *b) {
    pthread_mutex_lock(&b->lock);
}

static inline void broker_unlock(broker *b) {
    pthread_mutex_unlock(&b->lock);
}

// Never 0. Groups and strict consumers share the scratch sets' names, so they are seeded apart.
static inline int64_t name_hash(bytes name, uint64_t seed) {
    return (int64_t)(XXH3_64bits_withSeed(name.ptr, name.len, seed) | 1);
}

static inline int64_t group_hash(const message *m) {
    return message_has(m, FIELD_GROUP_ID) ? name_hash(message_field(m, FIELD_GROUP_ID), 0) : 0;
}

// On the steady clock, or 0.
static inline int64_t expiry_ms(const message *m) {
    int64_t steady_ms = m->expiration_ms + m->skew_ms;
    return !m->expiration_ms ? 0 : steady_ms > 0 ? steady_ms : 1;
}

static inline bytes queue_name(const queue *q) {
    return (bytes){q->name, q->name_length};
}

static inline int64_t queue_depth(const queue *q) {
    return q->saved.depth + q->fresh;
}
