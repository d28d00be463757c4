// The broker's side of a handler's transaction: its sends and the end of its delivery join the
// group commit. These take the lock themselves. A delivery may be NULL where that is not said.
#pragma once

#include "broker/types.h"
#include "store/dedup.h"

typedef struct {
    delivery *delivery; // NULL for work that answers to no message
    message **sends;
    size_t send_count;
    bool acknowledged; // the delivery ends with it
    bool wrote;        // it has run SQL in the group's open transaction
    // Private, and zero at first.
    bool admitted;
    dedup_key *keys;
} work;

// Fails if work on the delivery must be thrown away. For the writer's holder, or a guess.
bool work_is_fresh(const delivery *d, fault *f);
// For the writer's holder, before it keeps SQL that it could not take back: after this, work_keep
// does not fail.
bool work_admit(broker *b, work *w, fault *f);
// Takes the sends, unless it fails.
bool work_keep(broker *b, work *w, fault *f);
void work_free(work *w);
// Ends a delivery with any verdict but an acknowledgement, and returns what that came to. `f` is
// replaced if that is because the delivery was not fresh.
outcome work_settle(broker *b, delivery *d, const verdict *v, fault *f);

// These three are for the writer's holder.

// Commits now. The delivery stays in flight, and nothing that it follows can be undone any more.
bool work_commit(broker *b, delivery *d, fault *f);
// The group's transaction is open, and keeps other programs out until a commit ends it.
void work_note_open_transaction(broker *b);
// The group's transaction has been rolled back: its neighbours run again at no cost. The delivery
// answers for that, unless it has to make way for one of them that comes before it in order.
void work_undo_lost(broker *b, delivery *culprit);

// Waits until the delivery's message, and the work that it follows, is on disk. Call it without the
// writer.
bool work_await_durable(broker *b, delivery *d, fault *f);
// The same for work in another database, which cannot be undone along with ours. A lent message is
// durable where it came from.
bool work_await_all_durable(broker *b, delivery *const *list, size_t count, fault *f);
int64_t work_dedup_window_ms(const broker *b);

// Whether producers are being refused for want of disk; whether a write has lately failed for it.
bool work_disk_low(const broker *b);
bool work_disk_lately_full(const broker *b);
// The size of the committed database, or 0 if that cannot be read.
int64_t work_committed_file_bytes(broker *b);
