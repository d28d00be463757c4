// The timers of ctx:schedule. A row's id says which of three states it is in:
//
//   id                     key   message
//   | due time | turn |    set   set       pending; so the rows lie in the order of firing
//   -| segment | slot |    set   NULL      fired: its message waits there, and can be withdrawn
//   -| segment | slot |    NULL  NULL      withdrawn: that message must not be handled
//
// The rows of the last two kinds go with their segment, whatever becomes of the message. Only the
// writer's holder uses this. Times are on the steady clock.
#pragma once

#include "base/fault.h"
#include "message/message.h"
#include "store/tally.h"

#include <sqlite3.h>

#define TIMER_TURN_BITS 20

typedef struct timer_table timer_table;

// Where a fired timer's message is. A segment of 0 stands for none.
typedef struct {
    int64_t segment;
    unsigned slot;
} timer_spot;

typedef struct {
    int64_t id, due_ms;
    bytes record; // the message, unaligned
    bool damaged;
} timer_row;

timer_table *timer_table_open(sqlite3 *db, store_tally *tally);
// Accepts NULL.
void timer_table_close(timer_table *t);
// Counts the rows, before any write.
bool timer_table_load(timer_table *t, fault *f);

// Withdraws the key's timer, if it has one, and gives it `m` as a new one unless that is NULL.
// `*fired` says where the earlier one's message waits.
bool timer_table_set(timer_table *t, bytes key, const message *m, int64_t due_ms, timer_spot *fired,
                     fault *f);
// Visits the pending ones, earliest first, until `visit` returns false.
bool timer_table_each(timer_table *t, bool (*visit)(const timer_row *row, void *user), void *user,
                      fault *f);
// A pending one's message has gone to this spot, or nowhere.
bool timer_table_fire(timer_table *t, int64_t id, timer_spot spot, fault *f);
bool timer_table_is_withdrawn(timer_table *t, timer_spot spot, bool *withdrawn, fault *f);
// Unless it has been withdrawn already, it cannot be from now on.
bool timer_table_claim(timer_table *t, timer_spot spot, bool *withdrawn, fault *f);
bool timer_table_forget_segment(timer_table *t, int64_t segment, fault *f);
