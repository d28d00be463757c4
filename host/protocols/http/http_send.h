// Turns requests into messages. All of this runs on the loop's thread.
#pragma once

#include "broker/broker.h"
#include "message/draft.h"
#include "protocols/http/http_request.h"

// Whether the path names a destination, as /queue/NAME does.
bool http_send_is_path(bytes path);
// Checks the destination and the user's right to it, and sets the limit for the body.
bool http_send_admit(http_request *r, fault *f);
// Sends the body as one message or a batch, and answers once that is durable, or with the reply.
void http_send(http_request *r, broker *b);

// Each is optional, as in a submission.
typedef struct {
    bytes dedup_id;
    uint64_t quota_bytes;
    int64_t reply_timeout_ms;
} http_send_terms;

// Sends the body as one message with the draft's headers. Once it is durable the answer is 200,
// or else the reply. A repeat waits for no reply.
void http_send_draft(http_request *r, broker *b, draft *d, const http_send_terms *terms);
