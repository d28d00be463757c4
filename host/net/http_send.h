// Turns requests into messages. All of this runs on the loop's thread.
#pragma once

#include "broker/broker.h"
#include "message/draft.h"
#include "net/http_request.h"

// Whether the path names a destination, as /queue/NAME does.
bool http_send_is_path(bytes path);
// Checks the destination and the user's right to it, and sets the limit for the body.
bool http_send_admit(http_request *r, fault *f);
// Sends the body as one message or a batch, and answers once that is durable, or with the reply.
void http_send(http_request *r, broker *b);
// Sends the body as one message with the draft's headers, and answers once it is durable.
void http_send_draft(http_request *r, broker *b, draft *d);
