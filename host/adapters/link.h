// A link is one direction of a connection: what one listener consumes, or what handlers send. It
// has a thread of its own, which opens sessions of its driver until the link is stopped.
#pragma once

#include "adapters/driver.h"
#include "broker/broker.h"

#include <pthread.h>
#include <stdatomic.h>

typedef struct inbound inbound;
typedef struct outbound outbound;

typedef struct {
    const char *name, *value;
} link_setting;

typedef struct {
    const driver *driver;
    const char *connection;
    const char *listener;    // NULL for an outbound link
    const char *destination; // inbound: the outside system's name for it
    const char *selector;    // or NULL
    link_setting *settings;
    size_t setting_count;
} link_options;

typedef enum { LINK_CONNECTING, LINK_CONNECTED, LINK_DISCONNECTED, LINK_PAUSED } link_state;

typedef struct {
    _Atomic uint64_t in_flight, received, acknowledged, skipped, forwarded, rejected, failures,
        lost;
} link_counters;

struct adapter_link {
    link_options options; // a copy
    broker *broker;
    inbound *in; // one of these two is set
    outbound *out;
    link_counters counters;
    int wake_fd;     // readable from link_wake until link_rearm
    fault last_loss; // why messages were last lost, if any were; only link_each may read it
    // Private.
    bool hurried; // apart from the atomics, which a read of this and `state` together would span
    pthread_t thread;
    atomic_bool paused, stopping;
    link_state state; // the registry's lock protects these three
    fault trouble;
    adapter_link *next;
};

adapter_link *link_start(broker *b, const link_options *options, bool paused, fault *f);
// Begins to stop it, without waiting.
void link_quiesce(adapter_link *l);
// Waits for running handlers' messages to be acknowledged, and frees the link.
void link_stop(adapter_link *l);
// Any thread may call these two.
void link_pause(const char *listener, bool paused);
// `visit` runs under a lock. `trouble` is NULL unless the link is disconnected.
void link_each(void (*visit)(void *user, const adapter_link *l, link_state, const char *trouble),
               void *user);

// For drivers and the two directions.

// A setting's text, or NULL.
const char *link_text(const adapter_link *l, const char *name);
// A setting that is a number, less any fraction, or 0.
int64_t link_number(const adapter_link *l, const char *name);
// Whether the session should wind down, for a pause or a stop.
bool link_halting(const adapter_link *l);
bool link_connected(const adapter_link *l);
// Shows the link as connected, or with a fault as disconnected.
void link_report(adapter_link *l, const fault *trouble);
// Logs and counts messages that were discarded before the listener got them, and says why.
void link_lose(adapter_link *l, uint64_t count, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
// Makes the wait before the next session the shortest. Call it on the link's thread.
void link_hurry(adapter_link *l);
// Ends a wait. Any thread may call it, from a callback too.
void link_wake(adapter_link *l);
// Call this before looking for the work that a link_wake announces.
void link_rearm(adapter_link *l);
// Waits for a wake, the timeout (-1 for none) or input on `fd` (-1 for none).
void link_wait(adapter_link *l, int fd, int timeout_ms);
