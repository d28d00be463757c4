// Packs arriving messages into segments and claims, which the next commit takes.
#pragma once

#include "broker/queues/claim.h"

// Zero-initialise it.
typedef struct {
    ARRAY(claim *) claims; // pinned
    ARRAY(segment *) segments;
} arrivals;

struct packer *packer_open(int64_t last_segment_id);
void packer_close(struct packer *p);

// Takes the message, and returns the segment that it is now the last of. `only` is the one queue
// that will claim it, or NULL if several will.
segment *packer_pack(broker *b, queue *only, message *m);
// Adds the segment's last message to the end of the queue.
claim *packer_enqueue(queue *q, segment *s);
// Moves the arrivals to `empty`. With `postponing`, lent ones that need not be stored yet stay.
void packer_take(broker *b, arrivals *empty, bool postponing);
// Empties them, once their commit has succeeded or failed.
void packer_release(broker *b, arrivals *taken);
// It changes with every new segment.
int64_t packer_last_segment_id(const broker *b);
// Whether so much is uncommitted that producers should wait. It needs no lock.
bool packer_congested(const broker *b);
prepare_gauge *packer_gauge(broker *b);
