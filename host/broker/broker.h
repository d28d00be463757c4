// The broker routes, selects, orders and retries messages, and makes it all durable in group
// commits. It knows nothing of sockets or Lua. Any thread may call it, except from a callback:
// callbacks run on any thread with the broker locked, so they only enqueue and return.
#pragma once

#include "base/fault.h"
#include "base/json_scan.h"
#include "message/message.h"

typedef struct broker broker;
typedef struct store store;

typedef struct {
    const char *path;
    int64_t dedup_window_ms;
    uint64_t disk_reserve_bytes; // with less room than this, producers are refused
} broker_options;

typedef struct {
    const char *destination;  // canonical. A topic's policy applies to its subscriptions
    uint64_t max_depth;       // 0 for no limit
    const char *expiry_queue; // canonical, or NULL
} destination_policy;

broker *broker_open(const broker_options *options, fault *f);
// Commits what is pending. Detach every consumer and close every feed first.
void broker_close(broker *b);
store *broker_store(broker *b);
// Deletes a durable subscription that has no consumer. `name` has no prefix.
bool broker_unsubscribe(broker *b, bytes name, int64_t *discarded, fault *f);
// Replaces the declared destinations.
void broker_declare(broker *b, const destination_policy *policies, size_t count);

// A message in flight to a consumer. It and its message live until it is settled.
typedef struct {
    const message *message;
    unsigned count;    // which delivery this is, from 1
    int64_t queue;     // with the message's id, names this delivery across restarts
    bool alone;        // it may undo its neighbours' work, so call broker_commit before handling it
    bool decoded;      // the consumer sets it if it reads the body as JSON
    json_packed *scan; // of the body, if that has been made ahead of time
} delivery;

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
} verdict;

typedef struct {
    delivery *delivery;
    verdict verdict;
} settlement;

// Only the broker can make one. Whatever answers a producer says yes only with one in hand, so no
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
    message **messages;
    size_t message_count;
    const settlement *settlements;
    size_t settlement_count;
    // Optional, and covers all the messages: if the first one's destination has seen this id within
    // the window, they are confirmed and dropped.
    bytes dedup_id;
    bool *repeated; // optional: set to true, before broker_submit returns, if that is so
    // Optional. Called exactly once if the submission is accepted, after every earlier submission
    // is durable too; but at once if it holds only non-persistent messages.
    confirm *confirm;
    // Optional. A producer that pipelines has its confirms record a failure here. Its later
    // messages are then refused for the same reason, and cannot overtake the ones that it must send
    // again.
    const fault *earlier_failure;
    // Optional. The most that the messages of these ones' FIELD_QUOTA may take up, dead letters
    // included. Past it they are refused with FAULT_OVER_QUOTA.
    uint64_t quota_bytes;
} submission;

// Sends and settles, all in one commit, without blocking on the disk. On success the broker owns
// the messages (not the array). A refusal changes nothing; only messages are ever refused.
bool broker_submit(broker *b, const submission *s, fault *f);
// broker_submit, waiting for the commit. It takes the messages whatever the result.
bool broker_submit_and_wait(broker *b, const submission *s, fault *f);

typedef struct {
    bytes key, value; // an absent value deletes the key
} remembered;

// Stores values and sends the messages of `s`, which may be NULL, in one commit, and waits for it.
// It takes the messages whatever the result.
bool broker_remember(broker *b, const submission *s, const remembered *values, size_t count,
                     fault *f);
// `*value` is the caller's to free, and NULL if the key has none.
bool broker_recall(broker *b, bytes key, char **value, size_t *size, fault *f);

// Reports a failed read or write of the host's own tables. Nothing is accepted or delivered for a
// moment, and FAULT_DAMAGED restarts the host to repair them.
void broker_stall(broker *b, const fault *f);

// Whether the message would fit under every maxDepth now.
bool broker_has_room(broker *b, message *m);
// Whether so much is uncommitted that producers should not be read until their confirms come.
bool broker_congested(broker *b);

// Commits whatever is pending, on this thread, which must not hold the writer. Without this call
// the broker's own thread does it, within a few milliseconds.
void broker_commit(broker *b);
// Commits what is pending, and returns holding the writer with no transaction open.
void broker_write_alone(broker *b);
// While promised, some thread calls broker_commit as soon as it runs out of messages, and when
// broker_overdue says so. Arrivals then get a chance to be handled without ever being stored.
// Takes no lock, so a callback may call it.
void broker_promise(broker *b, bool promised);
bool broker_overdue(broker *b, int64_t now_ns);
// For this long, listeners get only stored messages, so that one that kills the host is recognised.
void broker_store_first(broker *b, int64_t duration_ms);
// Moves the clocks forwards and acts on whatever falls due, for users' tests.
void broker_advance(broker *b, int64_t by_ms);
