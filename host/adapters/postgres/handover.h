// Moves sends from PostgreSQL into the local store once, though the two cannot commit together and
// another host may take the sends over at any moment.
//
//   1. The store commits a copy of them, as a value that nobody consumes.
//   2. PostgreSQL deletes their rows and keeps a receipt, or refuses because they have gone.
//   3. The store drops the copy, and sends the messages in the same commit if there is a receipt.
//
// After a failure or a crash, the last two steps are made again from the copy.
#pragma once

#include "adapters/link.h"
#include "postgres/record.h"

// Appends a message to a copy, which starts empty.
void handover_add(buffer *copy, int64_t place, bytes id, const message *m);
// It does not ask whether the destinations have room. After a failure, call handover_resume next.
bool handover_make(adapter_link *l, const buffer *copy, fault *f);
// Finishes the one that was interrupted, if any was.
bool handover_resume(adapter_link *l, fault *f);
