// How much of the database the messages of each FIELD_QUOTA take up. A segment is charged for as
// long as it is on disk, whichever queues claim it, so dead letters count and no deletion is
// missed.
#pragma once

#include "broker/queues/queue.h"

// Reads the totals, as the broker opens.
struct quotas *quota_open(queue_tables *tables, fault *f);
// Accepts NULL.
void quota_close(struct quotas *all);
// Whether the messages, which share a quota, would keep it within `limit_bytes`.
bool quota_admits(broker *b, message *const *messages, size_t count, uint64_t limit_bytes,
                  fault *f);
// A message counts from its arrival until the end of the commit that may store it.
void quota_arrive(broker *b, segment *s, const message *m);
void quota_leave(broker *b, const segment *s);
// Charges for the wanted slots of a segment that has just been written. Needs the writer, and not
// the lock.
bool quota_charge(queue_tables *tables, const segment *s, fault *f);
// Takes in the charges and refunds of a commit that has succeeded.
void quota_committed(broker *b);
