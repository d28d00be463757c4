// Gathers the sends, settlements and replies that one read brings, so that they cost one
// submission. Every session shares the one intake, so it must be submitted before the loop turns to
// anything else.
#pragma once

#include "session/receipts.h"

// Takes the message.
void intake_add_message(message *m);
size_t intake_message_count(void);
// There must be no messages yet, as a settlement may depend on their being accepted.
void intake_add_settlement(delivery *d, verdict v);
// Where to append the note of an answer that must follow the commit of everything before it.
buffer *intake_replies(void);
// Makes the replies wait for a commit, even if there is nothing to commit.
void intake_await_commit(void);
// False if the broker refused a message. Those before it are still sent, and it is answered.
bool intake_submit(receipts *r);
// Submits the settlements and these messages, all or none. It takes the messages if it succeeds,
// and empties the intake regardless.
bool intake_submit_with(receipts *r, message **messages, size_t count, fault *f);
