// The queues on disk. Messages are packed up to 64 to a segment. A run is one queue's claim on some
// of a segment's messages, so a topic's subscriptions share the bodies, and a batch costs a few
// rows.
//
//   queues 1--* runs *--1 segments           a run's key:       | lane | position |
//                1--* retries  1--* charges  a message's place: | lane | position | slot |
//
// Reads see committed data, on a connection of their own: the caller locks them. Writes need the
// writer and an open transaction. Times are on the steady clock unless noted; 0 means none.
#pragma once

#include "base/memory.h"
#include "message/slot_table.h"
#include "store/store.h"

typedef struct ledger ledger;

extern const char ledger_schema[];

// What a row of moonbean_runs must have in its checksum, as SQL.
#define LEDGER_RUN_CHECKSUM "moonbean_run_checksum(queue, segment, present)"
// Defines that function on the connection, and moonbean_count_bits.
bool ledger_add_functions(sqlite3 *db, fault *f);

typedef struct {
    int64_t depth, delayed, retrying, expired, unwanted;
    int64_t position; // no run has a higher one
    int64_t damaged;
} ledger_counts;

typedef struct {
    int64_t id;
    bytes name;            // absent for a queue that the next start deletes
    bytes topic, selector; // of a subscription
    ledger_counts counts;
} ledger_queue;

typedef struct {
    int64_t queue, key, segment;
    uint64_t present;  // a bit for each slot
    int64_t oldest_ms; // on the wall clock
    int64_t expires_ms, due_ms;
} ledger_run;

typedef struct {
    int64_t queue, place;
    int64_t attempts, due_ms;
    int64_t group, holder; // hashes of the group and the strict consumer that it holds back, or 0
    bytes error;
} ledger_retry;

// Bytes that count against a quota.
typedef struct {
    int64_t quota, bytes;
} ledger_charge;

typedef enum { TIMER_DELAY, TIMER_EXPIRY, TIMER_RETRY, TIMER_COUNT } ledger_timer;

// Reading a run that fails its checksum is FAULT_DAMAGED.
// A visitor returns false to stop. It may read more through the ledger, by a different call.
typedef bool ledger_queue_visitor(const ledger_queue *row, void *user);
typedef bool ledger_run_visitor(const ledger_run *row, void *user);
typedef bool ledger_retry_visitor(const ledger_retry *row, void *user);
typedef void ledger_segment_visitor(const stored_segment *row, void *user);
typedef void ledger_charge_visitor(const ledger_charge *row, void *user);

ledger *ledger_open(store *s, fault *f);
void ledger_close(ledger *l);
sqlite3 *ledger_reader(ledger *l);
// Until ledger_return_writer, reads use the writer's connection, if store_borrow allows it. They
// see the same rows. Deleting a segment visits each of its pages, and then finds them in the cache.
void ledger_borrow_writer(ledger *l);
void ledger_return_writer(ledger *l);

bool ledger_each_queue(ledger *l, ledger_queue_visitor *visit, void *user, fault *f);
// In order, from `first` up to but not including `end`.
bool ledger_each_run(ledger *l, int64_t queue, int64_t first, int64_t end,
                     ledger_run_visitor *visit, void *user, fault *f);
bool ledger_each_retry(ledger *l, int64_t queue, int64_t first, int64_t end,
                       ledger_retry_visitor *visit, void *user, fault *f);
// Runs whose delay is over, or that hold an expired message, earliest first.
bool ledger_each_due_run(ledger *l, ledger_timer timer, int64_t until_ms, ledger_run_visitor *visit,
                         void *user, fault *f);
// Retries that fall due after this time, earliest first.
bool ledger_each_due_retry(ledger *l, int64_t after_ms, ledger_retry_visitor *visit, void *user,
                           fault *f);
// Those of them that hold something back.
bool ledger_each_holding_retry(ledger *l, int64_t after_ms, ledger_retry_visitor *visit, void *user,
                               fault *f);
// The timer's first deadline after this time, or INT64_MAX.
bool ledger_next_due(ledger *l, ledger_timer timer, int64_t after_ms, int64_t *due_ms, fault *f);
// The highest id in use, even by a run whose segment has been lost.
bool ledger_last_segment(ledger *l, int64_t *id, fault *f);
// Nothing is visited if there is no such segment.
bool ledger_read_segment(ledger *l, int64_t id, ledger_segment_visitor *visit, void *user,
                         fault *f);
// Each quota's total. Call it once, before any write.
bool ledger_load_charges(ledger *l, ledger_charge_visitor *visit, void *user, fault *f);
// `*content` is the caller's to free, and NULL where there is no such key.
bool ledger_read_value(ledger *l, bytes key, char **content, size_t *size, fault *f);

bool ledger_put_queue(ledger *l, const ledger_queue *row, fault *f);
bool ledger_put_segment(ledger *l, stored_segment row, fault *f);
// Replaces it, unless more than one run claims it.
bool ledger_shrink_segment(ledger *l, stored_segment row, bool *shrunk, fault *f);
// The charge is refunded when its segment is deleted or replaced.
bool ledger_put_charge(ledger *l, int64_t segment, ledger_charge charge, fault *f);
// After a commit or a rollback: visits the charges and refunds since the last call, unless `visit`
// is NULL.
void ledger_end_charges(ledger *l, ledger_charge_visitor *visit, void *user);
// Inserts or updates the run. One with nothing present is deleted, and its segment once unclaimed.
bool ledger_put_run(ledger *l, const ledger_run *row, fault *f);
// Gives a delayed run its place in a lane.
bool ledger_move_run(ledger *l, int64_t queue, int64_t key, int64_t new_key, fault *f);
bool ledger_put_retry(ledger *l, const ledger_retry *row, fault *f);
bool ledger_delete_retry(ledger *l, int64_t queue, int64_t place, fault *f);
// An absent value deletes the key.
bool ledger_put_value(ledger *l, bytes key, bytes content, fault *f);
// Deletes a bounded part of a queue, and sets `*gone` when nothing is left of it.
bool ledger_erase_queue(ledger *l, int64_t queue, bool *gone, fault *f);
