#include "session/confirmation.h"

#include "base/memory.h"

static void report(loop_task *task) {
    confirmation *c = CONTAINER_OF(task, confirmation, task);
    fault *failure = c->failure;
    if (c->proof)
        c->committed(c, c->proof);
    else
        c->refused(c, failure);
    free(failure);
}

// This and the next run on any thread, with the broker locked.
static void on_committed(confirm *self, const commit_proof *proof) {
    confirmation *c = CONTAINER_OF(self, confirmation, confirm);
    c->proof = proof;
    loop_post(&c->task);
}

static void on_refused(confirm *self, const fault *why) {
    confirmation *c = CONTAINER_OF(self, confirmation, confirm);
    c->failure = memcpy(NEW(fault), why, sizeof *why);
    if (c->shared_failure)
        *c->shared_failure = *why;
    loop_post(&c->task);
}

bool confirmation_submit(confirmation *c, broker *b, submission work, fault *shared_failure,
                         fault *f) {
    *c = (confirmation){.committed = c->committed,
                        .refused = c->refused,
                        .confirm = {.committed = on_committed, .refused = on_refused},
                        .task.run = report,
                        .shared_failure = shared_failure};
    work.confirm = &c->confirm;
    work.earlier_failure = shared_failure;
    return broker_submit(b, &work, f);
}
