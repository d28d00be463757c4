// A runner is what one thread needs in order to call listeners' code, one call at a time: its
// watch, its entry in the crash file, its transaction, and what is known so far about the call's
// result.
#pragma once

#include "message/draft.h"
#include "modules/http_client.h"
#include "pool/call/instance_state.h"
#include "pool/containment/crash_file.h"
#include "pool/containment/watchdog.h"
#include "store/once.h"
#include "transaction/transaction.h"

#define REASON_BYTES 2048
#define ROLLBACK_ONLY_REASON "ctx:setRollbackOnly() was called"

typedef struct runner runner;

// What the pool offers to every call.
typedef struct {
    broker *broker;
    once *once;
    // Set in a test pool, where time is simulated and the test answers HTTP. Both are marshal.h's.
    void (*ask_test)(runner *r, bytes request, buffer *answer);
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
    unsigned cached; // a bit for each of the instance's cache slots that this call has filled
    bool exhausted, too_deep; // the allocator has stopped it
    sql *statement;           // whose statement is in use
    int64_t last_rowid;
    int64_t first_write_ns; // when it asked for the writer, if `times_first_write`
} call_state;

struct runner {
    services *services;        // NULL where scripts are only loaded
    void (*blocks)(runner *r); // optional: the call is about to wait
    bool times_first_write;
    watch watch;
    crash_thread crash_thread;
    transaction transaction;
    call_state call;
    buffer reason, trace;
    buffer correlation_id; // of the message being settled
    // These are made on first use, and reused.
    draft draft;
    buffer scratch;
    http_client *http;
    sqlite3 *reader;
    sql *reader_sql;
};

// On the thread that will use it. Zero it first; the callbacks may be set.
void runner_open(runner *r, services *s);
void runner_close(runner *r);

// Starts the watch on a call. `d` is NULL unless the task is TASK_MESSAGE.
void runner_begin(runner *r, instance *in, task t, delivery *d, bool on_trial);
// Takes lua_pcall's status and returns the verdict, which lasts until the next call. The unit is
// left for the caller to settle.
const verdict *runner_end(runner *r, int status);
// Whether the watchdog or the allocator has stopped the call.
bool runner_is_stopped(const runner *r);
// Records a traceback of L, from `level` outwards. It can raise.
void runner_trace(lua_State *L, runner *r, int level);
void runner_set_reason(runner *r, bytes reason);
