// A link is one direction of a connection: what one listener consumes, or what handlers send. This
// is what its driver and the two directions see of it; links.h runs it.
#pragma once

#include "adapters/driver.h"
#include "base/lock.h"
#include "base/memory.h"
#include "broker/broker.h"
#include "message/draft.h"

#include <pthread.h>
#include <stdatomic.h>

typedef struct inbound inbound;
typedef struct outbound outbound;

typedef struct {
    const char *name, *value;
} link_setting;

// A connection to PostgreSQL has links beyond the usual two kinds.
typedef enum {
    LINK_USUAL,
    LINK_RETRY,  // inbound: it lends a listener its retried dead letters
    LINK_RELAY,  // inbound: it lends sends to another connection's outbound link
    LINK_KEEPER, // neither inbound nor outbound: its driver's `pump` does everything
} link_role;

typedef struct {
    const driver *driver;
    link_role role;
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
    inbound *in; // one of these two is set, except for LINK_KEEPER
    outbound *out;
    link_counters counters;
    int wake_fd;     // readable from link_wake until link_rearm
    fault last_loss; // why messages were last lost, if any were; only links_each may read it
    // Private.
    bool hurried; // apart from the atomics, which a read of this and `state` together would span
    pthread_t thread;
    atomic_bool paused, stopping;
    link_state state; // link_lock protects these three
    fault trouble;
    adapter_link *next;
};

extern ranked_lock link_lock;

// A setting's text, or NULL.
const char *link_text(const adapter_link *l, const char *name);
// A setting that is a number, less any fraction, or 0.
int64_t link_number(const adapter_link *l, const char *name);
// Whether the session should wind down, for a pause or a stop.
bool link_halting(const adapter_link *l);
bool link_connected(const adapter_link *l);
// Changes its state, and logs the change. `trouble` may be NULL. Call it on the link's thread.
void link_enter(adapter_link *l, link_state state, const fault *trouble);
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
