// The queues on disk. Messages are packed up to 64 to a segment. A claim, which is a row of
// moonbean_runs, is one queue's hold on some of a segment's messages. So a topic's subscriptions
// share the bodies, and a batch costs a few rows.
//
//   queues 1--* claims *--1 segments 1--* charges     a claim's key:     | lane | position |
//          1--* retries                               a message's place: | lane | position | slot |
//
// One thread uses a queue_tables at a time. Writes need the writer's connection, and an open
// transaction. Times are on the steady clock unless noted; 0 means none.
#pragma once

#include "base/memory.h"
#include "message/slot_table.h"
#include "store/store.h"

typedef struct queue_tables queue_tables;

// What a row of moonbean_runs must have in its checksum, as SQL.
#define CLAIM_CHECKSUM "moonbean_run_checksum(queue, segment, present)"
// Defines that function on the connection, and moonbean_count_bits.
bool queue_tables_add_functions(sqlite3 *db, fault *f);

typedef struct {
    int64_t depth, delayed, retrying, expired, unwanted;
    int64_t position; // no claim has a higher one
    int64_t damaged;
} queue_counts;

typedef struct {
    int64_t id;
    bytes name;            // absent for a queue that the next start deletes
    bytes topic, selector; // of a subscription
    queue_counts counts;
} queue_row;

typedef struct {
    int64_t queue, key, segment;
    uint64_t present;  // a bit for each slot
    int64_t oldest_ms; // on the wall clock
    int64_t expires_ms, due_ms;
} claim_row;

typedef struct {
    int64_t queue, place;
    int64_t attempts, due_ms;
    int64_t group, holder; // hashes of the group and the strict consumer that it holds back, or 0
    bytes error;
} retry_row;

// Bytes that count against a quota.
typedef struct {
    int64_t quota, bytes;
} charge_row;

typedef enum { TIMER_DELAY, TIMER_EXPIRY, TIMER_RETRY, TIMER_KEYED, TIMER_COUNT } timer_kind;

// Reading a claim that fails its checksum is FAULT_DAMAGED.
// A visitor returns false to stop. It may read more through the tables, by a different call.
typedef bool queue_visitor(const queue_row *row, void *user);
typedef bool claim_visitor(const claim_row *row, void *user);
typedef bool retry_visitor(const retry_row *row, void *user);
typedef void segment_visitor(const stored_segment *row, void *user);
typedef void charge_visitor(const charge_row *row, void *user);

// The connection stays the caller's.
queue_tables *queue_tables_open(sqlite3 *db);
// Accepts NULL.
void queue_tables_close(queue_tables *t);
// From now on, the rows of fired timers are deleted with their segments.
void queue_tables_tidy_timers(queue_tables *t, timer_table *timers);

bool queue_tables_each_queue(queue_tables *t, queue_visitor *visit, void *user, fault *f);
// In order, from `first` up to but not including `end`.
bool queue_tables_each_claim(queue_tables *t, int64_t queue, int64_t first, int64_t end,
                             claim_visitor *visit, void *user, fault *f);
bool queue_tables_each_retry(queue_tables *t, int64_t queue, int64_t first, int64_t end,
                             retry_visitor *visit, void *user, fault *f);
bool queue_tables_each_claim_on(queue_tables *t, int64_t segment, claim_visitor *visit, void *user,
                                fault *f);
// Claims whose delay is over, or that hold an expired message, earliest first.
bool queue_tables_each_due_claim(queue_tables *t, timer_kind timer, int64_t until_ms,
                                 claim_visitor *visit, void *user, fault *f);
// Retries that fall due after this time, earliest first.
bool queue_tables_each_due_retry(queue_tables *t, int64_t after_ms, retry_visitor *visit,
                                 void *user, fault *f);
// Those of them that hold something back.
bool queue_tables_each_holding_retry(queue_tables *t, int64_t after_ms, retry_visitor *visit,
                                     void *user, fault *f);
// The timer's first deadline after this time, or INT64_MAX.
bool queue_tables_next_due(queue_tables *t, timer_kind timer, int64_t after_ms, int64_t *due_ms,
                           fault *f);
// The highest id in use, even by a claim whose segment has been lost.
bool queue_tables_last_segment(queue_tables *t, int64_t *id, fault *f);
// Nothing is visited if there is no such segment.
bool queue_tables_read_segment(queue_tables *t, int64_t id, segment_visitor *visit, void *user,
                               fault *f);
// Each quota's total. Call it once, before any write.
bool queue_tables_load_charges(queue_tables *t, charge_visitor *visit, void *user, fault *f);
// `*content` is the caller's to free, and NULL where there is no such key.
bool queue_tables_read_value(queue_tables *t, bytes key, char **content, size_t *size, fault *f);

bool queue_tables_put_queue(queue_tables *t, const queue_row *row, fault *f);
bool queue_tables_put_segment(queue_tables *t, stored_segment row, fault *f);
// Replaces it, unless more than one claim claims it.
bool queue_tables_shrink_segment(queue_tables *t, stored_segment row, bool *shrunk, fault *f);
// The charge is refunded when its segment is deleted or replaced.
bool queue_tables_put_charge(queue_tables *t, int64_t segment, charge_row charge, fault *f);
// After a commit or a rollback: visits the charges and refunds since the last call, unless `visit`
// is NULL.
void queue_tables_end_charges(queue_tables *t, charge_visitor *visit, void *user);
// Inserts or updates the claim. One with nothing present is deleted, and its segment once
// unclaimed.
bool queue_tables_put_claim(queue_tables *t, const claim_row *row, fault *f);
// Gives a delayed claim its place in a lane.
bool queue_tables_move_claim(queue_tables *t, int64_t queue, int64_t key, int64_t new_key,
                             fault *f);
bool queue_tables_put_retry(queue_tables *t, const retry_row *row, fault *f);
bool queue_tables_delete_retry(queue_tables *t, int64_t queue, int64_t place, fault *f);
// An absent value deletes the key.
bool queue_tables_put_value(queue_tables *t, bytes key, bytes content, fault *f);
// Deletes a bounded part of a queue, and sets `*gone` when nothing is left of it.
bool queue_tables_erase_queue(queue_tables *t, int64_t queue, bool *gone, fault *f);
