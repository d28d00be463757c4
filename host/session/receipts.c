#include "session/receipts.h"

#include "base/memory.h"
#include "session/confirmation.h"

#include <assert.h>
#include <utlist.h>

#define ANSWER_BYTES_MAX ((size_t)256 << 10)

typedef enum {
    RECEIPT_AWAITED,
    RECEIPT_COMMITTED,
    RECEIPT_FAILED,  // its commit did
    RECEIPT_REFUSED, // it was never submitted
    RECEIPT_PLAIN,   // it had nothing to commit
} receipt_state;

typedef struct receipt {
    confirmation confirmation;
    receipts *owner;
    struct receipt *prev, *next;
    receipt_state state;
    const commit_proof *proof;
    fault *why;
    size_t weight, note_len;
    char note[];
} receipt;

struct receipts {
    broker *broker;
    peer *peer;
    const receipts_terms *terms;
    void *user;
    receipt *owed; // oldest first
    size_t owed_count, owed_bytes;
    size_t answer_bytes; // added to the output since that was last drained
    bool ended, failed;
    fault commit_failure; // the broker's lock guards this
};

receipts *receipts_open(broker *b, peer *p, const receipts_terms *terms, void *user) {
    receipts *r = NEW(receipts);
    *r = (receipts){.broker = b, .peer = p, .terms = terms, .user = user};
    return r;
}

void receipts_close(receipts *r) {
    assert(!r->owed);
    free(r);
}

void receipts_regulate(receipts *r) {
    if (peer_drained(r->peer))
        r->answer_bytes = 0;
    bool paused = r->answer_bytes > ANSWER_BYTES_MAX || r->owed_count >= r->terms->max_count ||
                  r->owed_bytes > r->terms->max_bytes || (r->owed && broker_congested(r->broker));
    if (paused != r->peer->paused) {
        r->peer->paused = paused;
        peer_update(r->peer);
    }
    if (r->ended && !r->owed)
        peer_finish(r->peer);
}

void receipts_end(receipts *r) {
    r->ended = true;
    peer_ignore(r->peer);
    receipts_regulate(r);
}

static void answer(receipts *r, receipt_state state, bytes note, const commit_proof *proof,
                   const fault *why) {
    if (r->failed)
        return;
    size_t before = r->peer->out.len;
    if (proof)
        r->terms->committed(r->user, note, proof);
    else if (state == RECEIPT_PLAIN)
        r->terms->reached(r->user, note);
    else
        r->terms->refused(r->user, note, why);
    r->failed = state == RECEIPT_FAILED && r->terms->in_order;
    r->answer_bytes += r->peer->out.len - before;
    if (r->peer->out.len != before)
        peer_update(r->peer);
}

static void pay(receipts *r, receipt *due) {
    DL_DELETE(r->owed, due);
    r->owed_count--;
    r->owed_bytes -= due->weight;
    answer(r, due->state, (bytes){due->note, due->note_len}, due->proof, due->why);
    free(due->why);
    free(due);
}

static void conclude(receipt *done, receipt_state state) {
    receipts *r = done->owner;
    assert(done->state == RECEIPT_AWAITED);
    done->state = state;
    if (!r->terms->in_order)
        pay(r, done);
    while (r->owed && r->owed->state != RECEIPT_AWAITED)
        pay(r, r->owed);
    if (r->failed)
        r->terms->failed(r->user);
    receipts_regulate(r);
}

static fault *copy_fault(const fault *why) {
    return why ? memcpy(NEW(fault), why, sizeof *why) : NULL;
}

static void on_committed(confirmation *c, const commit_proof *proof) {
    receipt *done = CONTAINER_OF(c, receipt, confirmation);
    done->proof = proof;
    conclude(done, RECEIPT_COMMITTED);
}

static void on_refused(confirmation *c, const fault *why) {
    receipt *done = CONTAINER_OF(c, receipt, confirmation);
    done->why = copy_fault(why);
    conclude(done, RECEIPT_FAILED);
}

static receipt *receipt_new(receipts *r, receipt_state state, bytes note) {
    receipt *fresh = memory_alloc(sizeof *fresh + note.len);
    *fresh = (receipt){.confirmation = {.committed = on_committed, .refused = on_refused},
                       .owner = r,
                       .state = state,
                       .weight = sizeof *fresh + note.len,
                       .note_len = note.len};
    if (note.len)
        memcpy(fresh->note, note.ptr, note.len);
    return fresh;
}

static void owe(receipts *r, receipt *fresh) {
    DL_APPEND(r->owed, fresh);
    r->owed_count++;
    r->owed_bytes += fresh->weight;
}

bool receipts_submit(receipts *r, const submission *work, bytes note, fault *f) {
    if (r->ended) // the peer may close before a confirm would come
        return broker_submit(r->broker, work, f);
    receipt *fresh = receipt_new(r, RECEIPT_AWAITED, note);
    for (size_t i = 0; i < work->message_count; i++)
        fresh->weight += work->messages[i]->size;
    if (!confirmation_submit(&fresh->confirmation, r->broker, *work,
                             r->terms->in_order ? &r->commit_failure : NULL, f)) {
        free(fresh);
        return false;
    }
    owe(r, fresh);
    return true;
}

static void answer_in_turn(receipts *r, receipt_state state, bytes note, const fault *why) {
    if (!r->owed || !r->terms->in_order) {
        answer(r, state, note, NULL, why);
        return;
    }
    receipt *fresh = receipt_new(r, state, note);
    fresh->why = copy_fault(why);
    owe(r, fresh);
}

void receipts_follow(receipts *r, bytes note) {
    answer_in_turn(r, RECEIPT_PLAIN, note, NULL);
}

void receipts_refuse(receipts *r, bytes note, const fault *why) {
    answer_in_turn(r, RECEIPT_REFUSED, note, why);
}
