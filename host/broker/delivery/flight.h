// The life of a taken message.
//
//   begin -> in flight -> settle -> settled -> committed
//                |                     |
//                +-- OUTCOME_RETURNED  +-- flight_undo: back in its place, at no cost
#pragma once

#include "broker/delivery/outlet.h"

// A message that a settlement sends. It is routed by the commit, since it may yet be undone.
typedef struct {
    message *message;
    const flight *cause; // NULL for work that commits at once
    bool checked;        // it is dropped if `key` has been seen
    dedup_key key;
} output;

// What one commit makes durable of consumers' work. Zero-initialise it.
typedef struct {
    flight *first, *last;
    ARRAY(output) outputs;
} settlements;

struct flights *flights_open(void);
void flights_close(struct flights *all);

// `by` is NULL when the broker takes the message for itself.
flight *flight_begin(claim *c, unsigned slot, consumer *by);
// Whether work on it must be thrown away: its message was refused, or what it follows was undone.
// The writer's holder needs no lock for this, since nobody else makes a flight stale.
bool flight_stale(const flight *fl);
// It is not stale, and is to run again after other work, which its order then rests on.
void flight_follow_afresh(flight *fl);
// Notes a lent message's identity as in use. False if another flight has it.
bool flight_claim_identity(flight *fl, const dedup_key *identity);
// Which of the queue's present lenders the message is on loan from, or NULL.
lender *flight_lent(const queue *q, const message *m, loan_source *source);

// Applies a consumer's verdict, and returns what it came to.
outcome flight_settle(flight *fl, const verdict *v);
// Settles it with a fate other than FATE_RETRY.
void flight_finish(flight *fl, fate end);
void flight_expire(flight *fl);
// Whether a retry with this error waits by its handler's choice.
bool flight_is_snooze(bytes error);
// Makes a message in STATE_RETRYING due with the next commit.
void flight_hasten(claim *c, unsigned slot, bytes error);
// The same for the queue's retries that await their commit. Returns how many there are.
size_t flight_hasten_settled(broker *b, int64_t queue, bool snoozes);
// Makes dead letters of the damaged messages of a claim that is not delayed.
void flight_set_aside_damaged(claim *c);
// Sends the message when the settlement commits.
void flight_output(broker *b, output out);

// Swaps what has been settled since the last call for `empty`.
void flight_take_settled(broker *b, settlements *empty);
// Each of these two ends a settled flight.
void flight_committed(flight *fl);
void flight_undo(flight *fl);
// A commit has failed, so whatever follows uncommitted work is stale.
void flight_note_undoing(broker *b);
// After SQLite rolled back the open transaction: undoes the settlements that ran SQL in it, and
// those that follow them. `culprit`, if any, answers for it, unless it comes after one of those.
void flight_undo_lost(broker *b, flight *culprit);
// Whether the next delivery to a listener is the one to be handled alone.
bool flight_next_is_alone(broker *b);
