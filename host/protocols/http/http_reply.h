// Waits on a temporary queue for the reply to a request. All of this runs on the loop's thread.
#pragma once

#include "broker/broker.h"
#include "protocols/http/http_request.h"

typedef struct http_reply http_reply;

// Makes the queue, so call this before the message that names it is sent.
http_reply *http_reply_open(broker *b, int64_t timeout_ms, fault *f);
bytes http_reply_queue(const http_reply *w);
// Answers the request with the queue's first message, or with 504, and then closes itself.
void http_reply_await(http_reply *w, http_request *r);
// Accepts NULL.
void http_reply_close(http_reply *w);
