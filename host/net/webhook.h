// Webhooks: fixed paths that take anybody's POST as a message. This runs on the loop's thread.
#pragma once

#include "broker/broker.h"
#include "net/http_request.h"

// Strings are copied. The destination is canonical.
void webhook_add(bytes path, bytes destination);
void webhook_clear(void);
// Finds the request's destination, and sets the limit for the body.
bool webhook_admit(http_request *r, fault *f);
void webhook_send(http_request *r, broker *b);
