// Turns a row of the outbox into a message, or into a dead letter.
#pragma once

#include "message/draft.h"
#include "store/outbox_table.h"

// The caller's new message, or NULL with the reason why the row is malformed.
message *outbox_row_message(const outbox_row *row, draft *d, fault *f);
// The caller's new dead letter. Where the row is too large to fit in one, `*whole` is false, and
// the letter says that the row is in the table of oversize rows: the caller must put it there.
message *outbox_row_dead_letter(const outbox_row *row, draft *d, const fault *reason, bool *whole);
