// All the gates. One outlasts its consumer, so what holds a listener lasts through a reload, and
// hold_log.h takes it through a restart.
#pragma once

#include "broker/delivery/outlet.h"

struct gates *gates_open(void);
void gates_close(struct gates *all);
// As the broker opens, after the timers.
bool gates_load(broker *b, fault *f);
// From now on a test moves the clock, and rates are exact.
void gates_simulate(broker *b);

// Gives a new consumer its gate, if it needs one. With `strict`, a retry holds its key.
void gates_attach(consumer *c, const limit_policy *limits, bool strict);
void gates_detach(consumer *c);
gate *gates_ensure(consumer *c);
// NULL if no consumer of that name has a gate.
consumer *gates_find_consumer(const broker *b, const char *name);
void gates_add_back_off(gate *g, int64_t key, int64_t until_ms);

// When gates_ring is next due, on the steady clock, or INT64_MAX.
int64_t gates_alarm_ns(const broker *b);
// Wakes the consumers whose time has come.
void gates_ring(broker *b);
// For the writer's holder, after a commit whose timers fired at `fired_ms`. A back-off ends only
// here, once its own message has been released, so that no later message overtakes that one.
void gates_end_back_offs(broker *b, int64_t fired_ms);
// The id of a queue whose failed messages a breaker wants to have now, or 0. Each wish is told
// once.
int64_t gates_take_wish(broker *b);
// Those messages have been brought forward, and that is committed.
void gates_note_wish_granted(broker *b, int64_t queue);
// Ends the back-offs of the queue's listeners, and has their open breakers probe.
void gates_lift(broker *b, int64_t queue);

// Appends what holds the consumer, or some of its keys.
void gates_list_holds(const consumer *c, hold_list *holds);
loan_holds gates_loan_holds(const consumer *c);
