// One HTTP request, as its handler sees it. All of this belongs to the loop's thread.
#pragma once

#include "access/access.h"
#include "base/buffer.h"
#include "base/memory.h"
#include "base/named_bytes.h"
#include "message/destination.h"

#include <http_parser.h>

typedef named_bytes http_pair;

typedef struct http_request http_request;

struct http_request {
    enum http_method method;
    bytes path, query;        // as they were sent, with their %-escapes
    ARRAY(http_pair) headers; // names are in lower case
    buffer body;

    // Whoever admits the request sets these.
    void (*handle)(http_request *r); // gets the whole request, and answers it now or later
    size_t body_limit;
    access_pass pass;
    bool trusted; // it has shown a token, or needs none, so its connection is no stranger
    char destination[DESTINATION_SIZE];

    void *user; // the handler's
};

typedef struct {
    enum http_status status;
    bytes content_type;
    bytes headers; // more lines, each ending in CRLF
    bytes body;
} http_response;

// The first header with this lower-case name, or an absent string.
bytes http_header(const http_request *r, bytes name);
// What follows this scheme, such as "Bearer", in the Authorization header; or an absent string.
bytes http_credentials(const http_request *r, bytes scheme);
// Whether the text is the word, in any letter case.
bool http_token_is(bytes text, bytes word);
// Returns what comes before the separator, and leaves in `text` what comes after it.
bytes http_take_until(bytes *text, char separator);
// Undoes a path's %-escapes. The result points into `text` or `scratch`.
bytes http_decode_path(bytes text, buffer *scratch);
// Takes the next parameter off a query. It points into the query or `scratch`, until the next call.
bool http_next_parameter(bytes *query, buffer *scratch, http_pair *parameter);

// For a handler that may take long. The function, which must answer, is called when the peer has
// gone or the server is closing: at once, if that is so already.
void http_on_abandon(http_request *r, void (*abandon)(http_request *r));
// Answers the request, which is gone afterwards. The response is copied.
void http_respond(http_request *r, const http_response *response);
// The same, but it takes `body`, which the response points to, instead of copying it.
void http_respond_taking(http_request *r, const http_response *response, buffer *body);
// Answers with {"error": text, "code": code}. `headers` is as in http_response.
void http_refuse(http_request *r, enum http_status status, const char *code, const char *text,
                 bytes headers);
// http_refuse, with the status that the fault calls for.
void http_refuse_fault(http_request *r, const fault *f);
// 405. `allowed` is a list such as "GET, HEAD".
void http_refuse_method(http_request *r, const char *allowed);
// 413, for a body past `body_limit`.
void http_refuse_size(http_request *r);
// 400 or 431, for what the parser could not read.
void http_refuse_malformed(http_request *r, enum http_errno error);
