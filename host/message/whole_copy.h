// Copies a message with all that it has, its properties and times included, but for some fields.
#pragma once

#include "message/draft.h"

// `omitted` has a bit for each field to leave out. Others may be added before the finish, until
// which the original must last.
void draft_begin_whole(draft *d, const message *original, unsigned omitted);
// It cannot fail, if the copy has a destination.
message *draft_finish_whole(draft *d, bytes body);
