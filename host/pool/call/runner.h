// A runner is what one thread needs in order to call listeners' code, one call at a time: its
// watch, its entry in the crash file, its transaction, and what is known so far about the call's
// result.
#pragma once

#include "message/draft.h"
#include "modules/http_client.h"
#include "pool/call/stray.h"
#include "pool/call/surroundings.h"
#include "pool/containment/crash_file.h"
#include "pool/containment/fence.h"
#include "pool/containment/watchdog.h"
#include "transaction/transaction.h"

#include <semaphore.h>

#define REASON_BYTES 2048
#define ROLLBACK_ONLY_REASON "ctx:setRollbackOnly() was called"

typedef struct runner runner;

// What the pool offers to every call.
typedef struct {
    broker *broker;
    surroundings *surroundings; // NULL for the real ones
} services;

typedef enum { TASK_LOAD, TASK_START, TASK_MESSAGE, TASK_STOP, TASK_CLOSE } task;

// All zero at the start of a call.
typedef struct {
    instance *instance;
    task task;
    verdict verdict; // its texts are in the runner's buffers
    bool ended;      // the verdict is final, whatever the code does next
    bool rollback_only;
    bool in_transaction;   // REQUIRED, or inside ctx:transaction
    bool transaction_lost; // inside ctx:transaction, and SQLite has rolled it back
    bool durable;          // the message, and the work before it, is known to be on disk
    bool blocked;
    bool outwaited; // its time ran out on a server that had stopped answering, and it was postponed
    bool in_step;
    struct row_loop *loops; // see row_loop.h
    unsigned cached; // a bit for each of the instance's cache slots that this call has filled
    bool exhausted, too_deep; // the allocator has stopped it
    fence fence;
    bool handed_over; // it is abandoned, and another thread is to end it
    int64_t last_rowid;
    int64_t first_write_ns; // when it asked for the writer, if `times_first_write`
} call_state;

struct runner {
    services *services;        // NULL where scripts are only loaded
    void (*blocks)(runner *r); // optional: the call is about to wait
    // Needed for messages. The call has been abandoned: start a thread that carries on the work,
    // beginning with runner_take_over. Returns whether it could. It runs as a watch's callbacks do.
    bool (*replace_thread)(runner *r);
    stray_owner *stray_owner; // optional
    bool times_first_write;
    watch watch;
    crash_thread *crash_thread; // of the call in progress
    bool calls_apart;           // that call has a thread of its own
    sem_t call_over;            // posted when such a call ends or is abandoned
    transaction transaction;
    call_state call;
    buffer reason, trace;
    buffer correlation_id; // of the message being settled
    // These are made on first use, and reused.
    draft draft;
    buffer scratch;
    http_client *http;
};

// On the thread that will use it. Zero it first; the callbacks may be set.
void runner_open(runner *r, services *s);
void runner_close(runner *r);

// Calls the function that is on the instance's stack, below its arguments, with the message handler
// at index 1. TASK_CLOSE closes the state instead. `d` is NULL unless the task is TASK_MESSAGE.
typedef struct {
    instance *instance;
    task task;
    int arguments, results;
    delivery *delivery;
    bool on_trial;
} call_request;

// Returns the verdict, which lasts until the next call, and leaves the transaction for the caller
// to settle. If a message's call is abandoned, this never returns: see `replace_thread`. Any other
// has a thread of its own, and then this returns with the instance marked.
const verdict *runner_call(runner *r, const call_request *request);
// Makes the runner this thread's, and returns the abandoned call's verdict.
const verdict *runner_take_over(runner *r);
// Whether the watchdog or the allocator has stopped the call.
bool runner_is_stopped(const runner *r);
// Records a traceback of L, from `level` outwards. It can raise.
void runner_trace(lua_State *L, runner *r, int level);
void runner_set_reason(runner *r, bytes reason);
