// The timers of ctx:schedule, from the moment that they fall due: see store/timer_table.h. A timer
// fires in the commit that stores its message, so it fires once. Until a handler's transaction
// has claimed that message, withdrawing the timer takes it off its queues again.
#pragma once

#include "broker/delivery/outlet.h"

// As the broker opens, without the lock.
struct keyed_timers *keyed_timers_open(broker *b, fault *f);
// Accepts NULL.
void keyed_timers_close(struct keyed_timers *k);

// A commit calls these three in turn. Only the second runs under the lock, which must be kept until
// the commit has taken the arrivals.
bool keyed_timers_read_due(broker *b, int64_t now_ms, fault *f);
void keyed_timers_route(broker *b);
bool keyed_timers_write(broker *b, fault *f);

// The rest take the lock themselves.

// Drops a message that a listener has just taken, if it is a withdrawn timer's, and tells the
// consumer to look again. It waits for the writer.
bool keyed_timers_screen(flight *fl);

// These are for the writer's holder.

// A timer has been set for this time.
void keyed_timers_note_due(broker *b, int64_t due_ms);
timer_spot keyed_timers_spot(const delivery *d);
// The open transaction has withdrawn the key's fired timer. Its message leaves its queues, and
// comes back if that transaction is lost. A copy that is in flight is left to keyed_timers_screen.
void keyed_timers_recall(broker *b, timer_spot spot, bytes key);
