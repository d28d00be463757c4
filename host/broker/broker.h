// The broker routes, selects, orders and retries messages, and makes it all durable in group
// commits. It knows nothing of sockets or Lua. Any thread may call it, except from a callback:
// callbacks run on any thread with the broker locked, so they only enqueue and return.
#pragma once

#include "broker/types.h"

// Work smaller than this is never what fills a disk.
#define BROKER_LARGE_BYTES ((uint64_t)1 << 20)

typedef struct {
    const char *path;
    int64_t dedup_window_ms;
    uint64_t disk_reserve_bytes; // with less room than this, producers are refused
    body_preparer *prepare;
} broker_options;

broker *broker_open(const broker_options *options, fault *f);
// Commits what is pending. Detach every consumer and close every loan first.
void broker_close(broker *b);
store *broker_store(broker *b);
// Deletes a queue, a topic or a durable subscription that has no consumer, with its messages.
// `name` is canonical. It does not wait: the deletion is on disk once a later submission is
// confirmed. With no `discarded` to fill in, one that holds messages is refused.
bool broker_delete(broker *b, bytes name, int64_t *discarded, fault *f);
// Makes the queue's waiting retries and snoozes due, ends its listeners' back-offs, and has their
// open breakers probe. It waits for the commits. `name` is canonical.
bool broker_retry_now(broker *b, bytes name, size_t *count, fault *f);
// Replaces the declared destinations.
void broker_declare(broker *b, const destination_policy *policies, size_t count);

typedef struct {
    delivery *delivery;
    verdict verdict;
} settlement;

typedef struct {
    message **messages;
    size_t message_count;
    const settlement *settlements;
    size_t settlement_count;
    // Copied, for broker_read_value. They are the host's own, so with them the disk's reserve is
    // not kept from the messages.
    const keyed_value *values;
    size_t value_count;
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
    bool overfills; // no maxDepth refuses it, since its sender has asked broker_admits
} submission;

// Sends and settles, all in one commit, without waiting for that commit. On success the broker owns
// the messages (not the array). A refusal changes nothing; only messages are ever refused.
bool broker_submit(broker *b, const submission *s, fault *f);
// broker_submit, waiting for the commit. It takes the messages whatever the result.
bool broker_submit_and_wait(broker *b, const submission *s, fault *f);

// `*value` is the caller's to free, and NULL if the key has none.
bool broker_read_value(broker *b, bytes key, char **value, size_t *size, fault *f);

// Reports a failed read or write of the host's own tables. Nothing is accepted or delivered for a
// moment, and FAULT_DAMAGED restarts the host to repair them.
void broker_stall(broker *b, const fault *f);

// Whether the message would fit under every maxDepth now.
bool broker_has_room(broker *b, message *m);
// Whether a producer could submit these now.
bool broker_admits(broker *b, message **messages, size_t count);
// Whether the disk has room for `file_bytes` more, and for messages of this size too. `taken_bytes`
// is what the same work has written already. On a disk that is full anyway, it leaves the commit to
// find that out. It fails with FAULT_NO_SPACE.
bool broker_has_disk_for(broker *b, uint64_t file_bytes, uint64_t message_bytes,
                         uint64_t taken_bytes, fault *f);
// The fault of work that needs more than is free. Returns false.
bool broker_explain_no_room(fault_code code, uint64_t free_bytes, fault *f);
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
// For users' tests, before any listener is deployed: rates then leave no margin for a network.
void broker_simulate(broker *b);
// When a retry or a delay is next due or a hold next ends, on the steady clock; or INT64_MAX.
int64_t broker_next_due_ms(broker *b);
// Moves the clocks forwards and acts on whatever falls due, for users' tests.
void broker_advance(broker *b, int64_t by_ms);
