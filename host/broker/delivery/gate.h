// A gate stands between a listener and its queue. It applies the rate, the limit on each key's
// calls, back-offs and the circuit breaker, and keeps each of those apart from the others. A
// listener has none until it needs one, and these functions are for those that have.
#pragma once

#include "broker/delivery/breaker.h"
#include "broker/delivery/cursor.h"

void gate_begin_search(consumer *c);
// As the consumer is armed. An alarm may have rung unheard while its search had let go of the lock.
void gate_end_search(consumer *c);
// Before each step of the search: whether the listener as a whole may start a call. If not, the
// consumer is woken when that changes. gate_keys.h has the step for a listener with keys.
bool gate_opens(consumer *c);
// The gate was open, and the search has found nothing.
void gate_note_idleness(consumer *c);
// Gives a new flight its key.
void gate_issue_ticket(flight *fl);
// For a flight that was not found just now: whether its call may start. If not, the consumer is
// woken when it is worth asking again. It goes by the time of gate_begin_search, so that of one
// key's flights a later one is never admitted just after an earlier one was refused.
bool gate_admits(const flight *fl);
// A call starts, for this flight and any others of its batch.
void gate_enter(flight *fl);
// That call has ended. The flight must have entered.
void gate_leave(flight *fl, call_result result);
// If a failure is to cost no attempt, how long its message waits. Otherwise 0.
int64_t gate_excuse_ms(const consumer *c);
// The longest wait of a message that has just failed its `count`th delivery, or INT64_MAX.
int64_t gate_longest_retry_ms(const consumer *c, unsigned count);

// These two make the gate if there is none. Times are on the steady clock.
void gate_back_off(consumer *c, int64_t key, int64_t until_ms);
// The consumer is woken by then, unless it is woken sooner.
void gate_wake_at(consumer *c, int64_t due_ms);
