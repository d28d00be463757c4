// One submission's wait for its commit, which ends on the loop's thread. Every way in learns the
// fate of its sends through this. It never blocks.
#pragma once

#include "broker/broker.h"
#include "net/loop.h"

// Embed it, and set the first two fields. One of them is called, once, and may free it.
typedef struct confirmation {
    void (*committed)(struct confirmation *self, const commit_proof *proof);
    // `why` lasts for the call.
    void (*refused)(struct confirmation *self, const fault *why);

    // The rest is private.
    confirm confirm;
    loop_task task;
    const commit_proof *proof;
    fault *failure, *shared_failure;
} confirmation;

// broker_submit, with this as its confirm. If that fails, neither function is called.
// `shared_failure` is optional. Of the submissions that share one, none is accepted after one has
// failed to commit. Zero it, keep it until they have ended, and leave it to the broker's lock.
bool confirmation_submit(confirmation *c, broker *b, submission work, fault *shared_failure,
                         fault *f);
