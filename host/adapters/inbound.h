// The inbound side of a link. It lends what a driver fetches to the listener's queue, and has the
// driver acknowledge each message once the commit that finishes it is on disk.
#pragma once

#include "adapters/link.h"

// How often a link that holds messages looks at them unprompted.
#define INBOUND_TICK_MS 50
#define INBOUND_MARK_PREFIX "moonbean-filter "

inbound *inbound_open(adapter_link *l, fault *f);
void inbound_close(inbound *in);
// Drives a session until it fails, or has wound down. Messages that it leaves unfinished stay in
// the queue, and are matched with their redeliveries.
bool inbound_serve(inbound *in, void *session, fault *f);
// Lets go of messages between sessions. Returns whether none is left.
bool inbound_abandon(inbound *in);

// For drivers. A message is inbound_begin, any headers, then inbound_deliver.

typedef struct {
    bytes body;
    bytes receipt;     // copied, and handed to the driver's `acknowledge`
    bytes identity;    // the same on each delivery, and never reused; absent if there is none
    bytes producer_id; // what its producer calls it, which replies correlate by; or absent
    body_type body_type;
    int64_t timestamp_ms; // when it was sent, or 0
    unsigned attempts;    // deliveries that are known to have failed, on any host
    bool redelivered;
    bool selected; // the listener's selector has been applied already
    // If set, it is dead-lettered with this reason; with BODY_NONE, as a letter that has no retry.
    const char *defect;
} arrival;

// With a `group`, messages are handled in order of arrival within it, whatever their headers say.
void inbound_begin(inbound *in, bytes destination, bytes group);
void inbound_header(inbound *in, bytes name, bytes text);
// A message that the selector does not want is acknowledged, so no other consumer may be owed it,
// unless the driver has `pass_over`.
void inbound_deliver(inbound *in, const arrival *a);
// The same for a system that keeps messages as we do. It stands for all three steps, and takes the
// receipt, the identity, the attempts and the defect from the arrival.
void inbound_deliver_whole(inbound *in, const message *m, const arrival *a);
// Ends the message in place of inbound_deliver, and says whether the selector wants it.
bool inbound_selects(inbound *in);

// Says that the outside system takes a message back after this long without `renew`.
void inbound_lease(inbound *in, int64_t lease_ms);
// Drops the messages that no handler has. Call it on each pump until it says that none is held.
bool inbound_hand_back(inbound *in);
// A fingerprint of the destination and the selector, to record on an outside subscription.
const char *inbound_mark(const inbound *in);
// Whether this listener may consume from a subscription with that mark. Other text is no mark.
bool inbound_may_share(const inbound *in, bytes mark, fault *f);
