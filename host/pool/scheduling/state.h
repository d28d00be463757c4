// The pool's own structures. `lock` protects everything here that is not atomic or constant. The
// broker and the watchdog call in holding their locks, so never call either while holding this one.
#pragma once

#include "base/lock.h"
#include "pool/lua_api/instance.h"
#include "pool/scheduling/tally.h"

#include <uthash.h>
#include <utlist.h>

// A listener that has left this many threads behind is held: it gets no more messages.
#define MOST_STRAYS 8

typedef struct pool pool;

typedef struct listener {
    pool *pool;
    script *script; // this and `consumer` change only while it is drained
    consumer *consumer;
    instance *idle;
    unsigned instances;
    unsigned busy;      // workers that are serving it
    bool may_have_work; // the broker may have a message for it
    bool paused, draining;
    stray_owner stray_owner;
    unsigned strays;             // threads that its calls have left behind
    atomic_bool halted;          // it is paused, draining or held
    int64_t mean_ns;             // of a call's time before it asks for the writer
    int64_t quick_time_ns;       // how much of the quick worker's time it has had
    struct listener **run_queue; // the one that it is in, if any
    struct listener *prev, *next;
    // While its data source cannot be used: why, how long it rests, and when it tries again.
    fault trouble;
    int64_t rest_ns, retry_ns;
    tally tally;
    buffer last_error;
    int64_t last_error_ms;
    UT_hash_handle hh;
    char name[];
} listener;

typedef struct worker worker;

struct pool {
    services services;
    ranked_lock lock;
    pthread_cond_t changed; // a listener has drained, or a worker has gone idle
    listener *listeners;    // by name
    // The scheduler's.
    listener *quick, *slow; // the run queues
    unsigned slow_count;
    // The quick_time_ns of the quick listener that was chosen last.
    int64_t quick_floor_ns;
    worker *quick_worker;  // it serves the quick listeners, and has promised to commit
    bool quick_offered;    // the next worker to look takes it
    worker *idle;          // most recently used first
    unsigned workers;      // all of them
    unsigned most_workers; // after the system has refused a thread; otherwise 0
    unsigned surplus;      // how many are to end, so as to come down to that
    unsigned seeking;      // those that are awake and about to look for work
    unsigned sleeping;     // those in `idle`
    uint64_t slices;       // served so far
    bool closing;
};

listener *pool_find(pool *p, const char *name, fault *f);
