// Builds messages. Zero-initialise a draft, then reuse it: begin, fill in, finish.
#pragma once

#include "base/buffer.h"
#include "base/fault.h"
#include "message/message.h"

typedef struct {
    int priority;
    bool persistent;
    body_type body_type;
    int64_t expiration_ms; // on the wall clock; 0 for never
    int64_t ttl_ms;        // 0 for none; the earlier of the two applies
    int64_t delay_ms;
    bool unlimited; // draft_finish lets it be larger than the limits
    // Private.
    buffer fields;
    uint32_t fields_present;
    uint32_t headers_seen;
    size_t header_bytes;
    int64_t due_ms; // on the wall clock; the later of this and the delay applies
    bool bare;      // the destination was given with no prefix
    bytes routing;  // the prefix that a destination-type header asks for
    const message *original;
} draft;

void draft_begin(draft *d);
// Starts a copy that keeps the original's id, timestamp, priority, mode and body type, and those of
// its fields whose bits are in `kept`. Properties, expiry and delay are not copied.
void draft_begin_copy(draft *d, const message *original, unsigned kept);
// The first value given for a field counts. The value is not checked.
void draft_field(draft *d, field id, bytes text);
// Gives it a new FIELD_LETTER_ID.
void draft_letter_id(draft *d);
void draft_property(draft *d, bytes name, value v);
// Sets FIELD_DESTINATION from any accepted spelling.
bool draft_destination(draft *d, bytes text, fault *f);
// Takes one header by its name in a frame: a field, a setting or else a text property. The headers
// that belong to the frame itself (receipt, content-length, transaction) are ignored.
bool draft_header(draft *d, bytes name, bytes text, fault *f);
// Whether a header has set this field or setting.
bool draft_has_header(const draft *d, int id);
// Checks the limits, and returns the caller's new message or NULL. The draft can be finished again,
// with another body.
message *draft_finish(draft *d, bytes body, fault *f);
// The caller's new copy of a message, the same in all but its canonical destination.
message *draft_readdress(draft *d, const message *m, bytes destination);
void draft_free(draft *d);
