// The pool runs listeners: it takes their messages from the broker and calls their Lua code on a
// shared set of threads. One thread opens it, deploys and closes it; any may pause, resume or read
// the status.
#pragma once

#include "base/buffer.h"
#include "pool/call/script.h"
#include "pool/call/surroundings.h"
#include "pool/scheduling/tally.h"

typedef struct pool pool;

typedef struct {
    const char *crash_file;     // see crash_file.h; NULL for none
    surroundings *surroundings; // optional; it must outlast the pool
} pool_options;

typedef struct {
    bytes name, path, destination, last_error;
    int64_t last_error_ms;
    const char *state;
    unsigned instances, busy, max_session, strays;
    tally tally;
    // Of its data source.
    pg_server *server; // NULL if it has none
    fault trouble;     // why that cannot be used; FAULT_NONE if it can
    int64_t retry_ms;  // when it will be tried again, on the wall clock
} listener_status;

pool *pool_open(broker *b, const pool_options *options);
surroundings *pool_surroundings(const pool *p);
// Lets running handlers finish, and starts no more. A crash now ends the process instead of
// restarting it.
void pool_stop(pool *p);
// Stops, runs onStop, and frees every listener.
void pool_close(pool *p);

// Runs the script's top level; it needs no pool. `description` gets what the script returned.
bool pool_load(script *s, buffer *description, fault *f);
// Frees a script that has not been deployed, whether or not it loaded.
void pool_discard(script *s);
// Replaces the listener of that name, or else of that identity, if there is one. Takes the loaded
// script, whatever the result. After a failure the old version goes on.
bool pool_deploy(pool *p, script *s, bool paused, fault *f);
bool pool_undeploy(pool *p, const char *name, fault *f);
bool pool_pause(pool *p, const char *name, bool paused, fault *f);

// Calls `visit` for each listener, with the pool locked.
void pool_read_status(pool *p, void (*visit)(const listener_status *, void *user), void *user);
// Waits until no handler runs, none has a message to take, and their work is committed.
bool pool_await_idle(pool *p, int64_t timeout_ms);
