// Writes HTTP/1.1 responses. This runs on the loop's thread.
#pragma once

#include "protocols/http/http_request.h"

// Appends all but the body. `connection` is that header's value, and may be absent.
void http_response_write_head(buffer *out, const http_response *response, bytes connection);
