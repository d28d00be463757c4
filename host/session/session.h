// One remote client's conversation with the broker, whatever its protocol: its sends and their
// ordered confirms, subscriptions, credit, acknowledgements, transactions and rights. The protocol
// turns its input into these calls, and writes what its session_protocol is handed.
//
// All of this runs on the loop's thread, and none of it waits for the writer or for a commit. Calls
// are gathered, so end each run of them with session_proceed. A message that the broker refuses
// ends the session, perhaps inside a later call, which then fails and has no effect.
//
// The parts call one way, in this order: session, client_transactions and subscriptions, dispatch,
// browser, intake, receipts, confirmation.
#pragma once

#include "message/draft.h"
#include "session/types.h"

typedef struct session session;

// Logs in, or returns NULL. Either string may be absent. The session regulates the peer's reading,
// and finishes it after the end. The peer and the protocol must outlive it.
session *session_open(broker *b, peer *p, const session_protocol *protocol, bytes token,
                      bytes client_id, fault *f);
// Call it once the peer has closed.
void session_close(session *s);
// Unguessable.
const char *session_id(const session *s);
// Submits what has been gathered, and delivers what it can. Call it too when output is written.
void session_proceed(session *s);
// Only submits, so that what follows is answered apart. False if the session has ended.
bool session_flush(session *s);
// Where to append the reply to the last call. session_protocol's `reply` gets it in its turn: for
// a send or an acknowledgement, only with the proof of its commit. Not for use after the end.
buffer *session_replies(session *s);
// Whether the user still exists, and may still have its subscriptions.
bool session_allowed(session *s, fault *f);
// Takes no more messages, and delivers none. Acknowledgements and confirms go on.
void session_stop(session *s);
// Aborts its transactions and gives back what is unacknowledged, as OUTCOME_RETURNED or
// OUTCOME_DROPPED. The peer closes after the last reply. A second call does nothing.
void session_end(session *s, outcome unacknowledged);
bool session_ended(const session *s);

// Gives the draft its destination, and the broker's name for either if it is a temporary queue. To
// such a `reply_to` it also subscribes. Call it before the draft has these headers, as the first of
// a name counts.
bool session_address(session *s, draft *d, bytes destination, bytes reply_to, fault *f);
// Takes the message, whatever the result. `transaction` may be absent, here and below.
bool session_send(session *s, message *m, bytes transaction, fault *f);

bool session_subscribe(session *s, const subscription_request *request, fault *f);
// Ends the subscription with the request's id, or else the one to its destination. What that has
// not acknowledged can still be, for a time: see subscriptions.h. If the request is `durable`, it
// deletes a disposable subscription too, or the one with the request's name, which need not be
// open.
bool session_unsubscribe(session *s, const subscription_request *request, fault *f);
// Whether that subscription only browses, so that there is nothing to acknowledge.
bool session_browses(const session *s, bytes subscription_id);
// These give NULL, or a delivery to pass straight to session_acknowledge. The second searches every
// subscription, unless one has that id.
held_delivery *session_find_number(const session *s, bytes subscription_id, uint64_t number);
held_delivery *session_find_message(const session *s, bytes subscription_id, bytes message_id);
// The credit comes back at once. In a transaction, the outcome waits for the commit.
bool session_acknowledge(session *s, held_delivery *h, outcome result, bytes transaction, fault *f);

bool session_begin(session *s, bytes transaction, fault *f);
// All or nothing. `reply` stands for an append to session_replies, and is dropped if this fails.
bool session_commit(session *s, bytes transaction, bytes reply, fault *f);
bool session_abort(session *s, bytes transaction, fault *f);
