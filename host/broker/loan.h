// A loan gives the broker messages that an outside system still owns. They wait in an inbound queue
// and are consumed, retried and dead-lettered like any others, but a restart forgets them. Each
// one's identity is recorded in the commit that finishes it.
#pragma once

#include "broker/types.h"

typedef struct loan loan;

// `queue` starts with INBOUND_PREFIX. `done` is a broker callback, called once for each message.
// A queue may have several loans.
loan *loan_open(broker *b, const char *queue, void (*done)(void *user, uint64_t token, loan_result),
                void *user);
// Before the first loan_lend. `spent` is a broker callback, called just before `done` for a message
// that is let go of after attempts have failed here.
void loan_report_attempts(loan *l, void (*spent)(void *user, uint64_t token, unsigned attempts));
// Before the first loan_lend. `retrying` is a broker callback, called when a message starts to wait
// for a retry, with the attempts that it has used up.
void loan_report_retries(loan *l, void (*retrying)(void *user, uint64_t token, unsigned attempts));
// Before the first loan_lend. Dead letters are then not stored here: `dead`, a broker callback, is
// called in place of `done`, and owns the letter. The message's identity is not recorded.
void loan_take_letters(loan *l, void (*dead)(void *user, uint64_t token, message *letter));
// The messages that must follow that one wait until this is called.
void loan_end_letter(loan *l, uint64_t token);
// Takes the messages, which have FIELD_SOURCE. Those with a FIELD_IDENTITY that this queue has
// finished within the dedup window are not delivered again.
void loan_lend(loan *l, message **messages, size_t count);
// Lets go of every lent message in the queue that is not in flight, whichever loan it is of, with
// LOAN_REFUSED. Waits for a commit.
void loan_hand_back(loan *l);
// About how many lent messages await a retry, a held key or a batch, or wait in a group behind one.
size_t loan_set_aside(loan *l);
loan_holds loan_read_holds(loan *l);
// `done` is not called after this returns, and what is still waiting is forgotten.
void loan_close(loan *l);
