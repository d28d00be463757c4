// Runs moonbean.host.api on threads of its own, which start on demand and end when they are idle.
#pragma once

#include "broker/broker.h"
#include "protocols/http/http_request.h"

// Gives the handles that each request carries to Lua.
void http_api_open(broker *b, void *pool);
// Answers the request later. Slow requests share a few threads, and never hold up the others.
// Call it on the loop's thread.
void http_api_serve(http_request *r, bool slow);
// Makes long walks through a queue give up.
void http_api_stop(void);
// Waits for the threads to end. Every request must have been answered.
void http_api_close(void);
