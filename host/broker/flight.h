// The life of a taken message.
//
//   begin -> in flight -> settle -> in the open batch -> committed
//                |                        |
//                +----- OUTCOME_RETURNED  +----- flight_undo: back in its place, at no cost
#pragma once

#include "broker/state.h"

#define FLIGHT_OF(d) CONTAINER_OF(d, flight, delivery)

// `c` is NULL when the broker takes the message for itself.
flight *flight_begin(run *r, unsigned slot, consumer *c);
// Whether work on it must be thrown away: its message was refused, or what it follows was undone.
bool flight_stale(const flight *fl);
// Notes a lent message's identity as in use. False if another flight has it.
bool flight_claim_identity(flight *fl, const dedup_entry *identity);
// Whether the message is on loan from the queue's present feed.
bool flight_lent(const queue *q, const message *m, feed_source *source);

// Applies a consumer's verdict, and returns what it came to.
outcome flight_settle(flight *fl, const verdict *v);
// Settles it with a fate other than FATE_RETRY.
void flight_finish(flight *fl, fate end);
void flight_expire(flight *fl);
// Makes dead letters of the run's damaged messages.
void flight_set_aside_damaged(run *r);
// Sends the message when the settlement commits. `cause` is NULL for work that commits at once.
void flight_output(broker *b, const flight *cause, message *m, bool copy);

// Each of these two ends a settled flight.
void flight_committed(flight *fl);
void flight_undo(flight *fl);
// After SQLite rolled back the open transaction: undoes the settlements that ran SQL in it, and
// those that follow them. Returns whether one of them comes before `culprit` in its order.
bool flight_undo_lost(broker *b, const flight *culprit);
