// What an adapter implements. A driver only speaks to its outside system: the link reconnects it,
// and inbound.h and outbound.h keep the books. Every call comes on the link's own thread.
#pragma once

#include "base/fault.h"
#include "message/header.h"

typedef struct adapter_link adapter_link;

// How much an inbound link can take.
typedef struct {
    size_t room;   // more messages; 0 while it is full or winding down
    size_t window; // how many it aims to hold
    size_t
        set_aside; // held messages that wait for a retry or a key, and need no place in the window
} demand;

// A message to forward. It lasts for one call of `send`.
typedef struct {
    uint64_t serial;   // for outbound_confirm and outbound_reject
    bytes destination; // as the handler wrote it
    bytes name;        // the same, less any /queue/ or /topic/
    bytes dedup_id;    // the same on every attempt
    const message *message;
} departure;

// The message's other headers. A driver sends `dedup_id` before these.
static inline header_cursor departure_headers(const departure *d) {
    return (header_cursor){.message = d->message,
                           .omitted = 1U << FIELD_DESTINATION | 1U << FIELD_DEDUP_ID};
}

typedef struct {
    const char *name;
    bool reports;   // it calls link_report, where others count as connected once they are open
    bool paced;     // it fetches only on demand, from a backlog that other hosts share
    bool forgetful; // the outside system keeps no copy, so messages are stored as they arrive

    // Loads its library. Optional.
    bool (*load)(fault *f);
    // Returns a session, subscribed if the link is inbound. It may block for a few seconds.
    void *(*open)(adapter_link *l, fault *f);
    // Flushes acknowledgements. The outside system gets back whatever had none.
    void (*close)(void *session);
    // Optional. Whether a close has left its library unusable in this process.
    bool (*is_stuck)(void);
    // Does the waiting I/O, calling inbound_deliver or outbound_confirm. With nothing to do it
    // waits, until the timeout or a link_wake at the latest. `d` is NULL except on an inbound link.
    // A failure ends the session.
    bool (*pump)(void *session, const demand *d, int timeout_ms, fault *f);

    // Inbound. Each takes a receipt that this session gave to inbound_deliver, with a NUL after it.
    void (*acknowledge)(void *session, bytes receipt);
    // Extends its lease. Optional; see inbound_lease.
    void (*renew)(void *session, bytes receipt);
    // Optional. The listener's selector does not want it. Without this it is acknowledged.
    void (*pass_over)(void *session, bytes receipt);
    // Optional. It waits here for a retry, having used up this many attempts.
    void (*retrying)(void *session, bytes receipt, unsigned attempts);
    // Hands it back, where `close` alone would not. Optional. The session is about to end.
    void (*release)(void *session, bytes receipt);

    // Outbound. A failure ends the session, and what is unconfirmed is sent again on the next.
    bool (*send)(void *session, const departure *d, fault *f);
} driver;

extern const driver files_driver, kafka_driver, nats_driver, nng_driver, postgres_driver,
    stomp_driver;
// For LINK_KEEPER.
extern const driver postgres_relay_driver;
