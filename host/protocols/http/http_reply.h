// Answers a request with the reply to its message. This runs on the loop's thread.
#pragma once

#include "protocols/http/http_request.h"
#include "session/reply_queue.h"

// Takes the queue, and answers with its first message, or with 504.
void http_reply_await(http_request *r, reply_queue *q, int64_t timeout_ms);
