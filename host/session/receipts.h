// The answers that one connection is owed, and the back-pressure that bounds them: its peer is not
// read while too much awaits a commit, or too many answers await the socket. All of this runs on
// the loop's thread, and none of it blocks.
//
// A note is the caller's own bytes, from which it will make an answer. It is copied, and comes back
// to one handler.
#pragma once

#include "broker/broker.h"
#include "net/peer.h"

typedef struct receipts receipts;

// The handlers append to the peer's output. They may be called from inside the functions below.
typedef struct {
    // Answers keep the order of the calls, and a failed commit is the last to be answered: later
    // submissions are refused, so that none overtakes what the client must send again.
    bool in_order;
    // Reading pauses at this many awaited commits, or past this many bytes in them.
    size_t max_count, max_bytes;
    void (*committed)(void *user, bytes note, const commit_proof *proof);
    void (*refused)(void *user, bytes note, const fault *why);
    void (*reached)(void *user, bytes note); // for receipts_follow
    void (*failed)(void *user);              // `in_order` alone: after a failed commit's `refused`
} receipts_terms;

// The terms and the peer must outlive it.
receipts *receipts_open(broker *b, peer *p, const receipts_terms *terms, void *user);
// Call it once the peer has closed, which is after the last answer.
void receipts_close(receipts *r);
// broker_submit, to be answered by `committed` or `refused`; by neither if this fails. After
// receipts_end the work is still done, but not answered.
bool receipts_submit(receipts *r, const submission *work, bytes note, fault *f);
// These two answer, in their turn, something that needs no commit.
void receipts_follow(receipts *r, bytes note);
void receipts_refuse(receipts *r, bytes note, const fault *why);
// Pauses or resumes reading. Call it after a run of the three above, and when output is written.
void receipts_regulate(receipts *r);
// Discards further input, and finishes the peer after the last answer.
void receipts_end(receipts *r);
