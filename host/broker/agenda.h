// What awaits a commit, what falls due when, and so when the housekeeper must wake.
#pragma once

#include "base/clock.h"
#include "broker/parts.h"
#include "store/queue_tables.h"

// The longest that work waits for its commit while more keeps coming.
#define COMMIT_WITHIN_NS (5 * NS_PER_MS)

// What a commit has to do beyond the queues' rows. Zero-initialise it.
typedef struct {
    confirm *confirms, *last_confirm;
    ARRAY(keyed_value) values; // these own their strings
} errands;

struct agenda *agenda_open(void);
void agenda_close(struct agenda *a);

// Something awaits a commit, which follows within a few milliseconds.
void agenda_note(broker *b);
// And somebody waits for it, so it follows as soon as no handler is about to do it anyway.
void agenda_hurry(broker *b);
void agenda_confirm(broker *b, confirm *c);
void agenda_put_value(broker *b, keyed_value v);
// Swaps what has gathered for `empty`. Nothing awaits a commit any more.
void agenda_take(broker *b, errands *empty);
// Empties them, and returns their confirms.
confirm *errands_end(errands *e);
// Whether the housekeeper should commit. With `lazy`, only if somebody waits.
bool agenda_wants_commit(const broker *b, int64_t now_ns, bool lazy);

// These need no lock.
bool agenda_pending(const broker *b);
bool agenda_promised(const broker *b);
void agenda_promise(broker *b, bool promised);
bool agenda_overdue(const broker *b, int64_t now_ns);
// After a commit of so many new messages. Handlers get a turn, in which none is overdue.
void agenda_note_commit(broker *b, size_t arrived, int64_t began_ns);
// Counts the commits that have begun.
void agenda_count_commit(broker *b);
uint64_t agenda_commits(const broker *b);

// Deadlines are on the steady clock, and INT64_MAX for none. Only the writer's holder changes them
// or the horizon, so it may read them without the lock.
int64_t agenda_due_ms(const broker *b, timer_kind timer);
int64_t agenda_next_due_ms(const broker *b);
void agenda_set_due(broker *b, timer_kind timer, int64_t due_ms);
// Brings the deadline forward to this time, unless that is 0.
void agenda_due_by(broker *b, timer_kind timer, int64_t due_ms);
// Every retry that is due by the horizon has been released.
int64_t agenda_horizon_ms(const broker *b);
void agenda_set_horizon(broker *b, int64_t horizon_ms);

// Until then listeners get only stored messages.
void agenda_store_first(broker *b, int64_t until_ns);
bool agenda_stores_first(broker *b);

// For the housekeeper; it lets go of the lock. Unless `ticking`, any note ends the sleep.
void agenda_sleep(broker *b, int64_t until_ns, bool ticking);
void agenda_wake(broker *b);
