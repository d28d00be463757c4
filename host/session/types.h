// What a session and its protocol pass to each other.
#pragma once

#include "broker/types.h"
#include "net/peer.h"

// How another connection's temporary queue is spelled, as in ActiveMQ.
#define REMOTE_TEMPORARY_PREFIX "/remote-temp-queue/"

typedef enum {
    ACK_WHEN_WRITTEN, // a delivery is acknowledged once the socket has taken it, and costs no
                      // credit
    ACK_CUMULATIVE,   // an acknowledgement covers the subscription's earlier deliveries too
    ACK_INDIVIDUAL,
} ack_mode;

// Strings are copied, and all but the first two may be absent.
typedef struct {
    bytes id;          // the client's name for it, within the session
    bytes destination; // in any spelling. A temporary queue is the session's own
    bytes selector;
    bytes name;           // of a topic's subscription, which others may then share or resume
    bool durable, shared; // of a named one
    bool unscoped;        // the name is the same whatever the client's id
    bool disposable;      // it can be deleted by its id, without its name
    bool auto_delete;     // its queue goes, with any messages, if this is its last consumer
    bool browses;         // it is shown what its queue holds, and takes nothing
    ack_mode mode;
    int64_t credit;      // how many deliveries may be unacknowledged
    size_t window_bytes; // if not 0, nothing more is delivered while this much is unacknowledged
} subscription_request;

// A message for the client. All of this lasts for the call that it is passed to.
typedef struct {
    const delivery *delivery; // NULL once a browser has been shown everything
    bytes subscription_id;
    bytes destination; // as the client knows it
    uint64_t number;   // names the delivery within the session
    bool awaits_ack;
} outgoing;

// A delivery that the client has not acknowledged.
typedef struct held_delivery held_delivery;

// The functions append to the peer's output, and must not call the session.
typedef struct {
    const char *name;  // for the log
    const char *label; // begins its consumers' names
    // What is noted of a message that a consumer refused, lost with its connection, or gave back.
    const char *refused_reason, *dropped_reason, *returned_reason;
    // Hands back bytes from session_replies, in order, once all the work before them is durable.
    void (*reply)(peer *p, bytes replies);
    // Comes instead if some of that work was refused. It is the last word: the session ends.
    void (*refuse)(peer *p, bytes replies, const fault *why);
    void (*deliver)(peer *p, const outgoing *o);
} session_protocol;
