// Gathers a request's line and headers from the pieces that the parser hands over.
#pragma once

#include "protocols/http/http_request.h"

typedef struct {
    size_t start, name_len, value_len;
    bool has_value;
} http_head_line;

// Zero-initialise it.
typedef struct {
    buffer text; // the target, then each name and value
    size_t target_len;
    ARRAY(http_head_line) lines;
} http_head;

void http_head_add_target(http_head *h, bytes piece);
void http_head_add_name(http_head *h, bytes piece);
void http_head_add_value(http_head *h, bytes piece);
// Points the request's path, query and headers into the head, and checks what the parser does not.
bool http_head_finish(http_head *h, const http_parser *parser, http_request *r, fault *f);
// The memory that it holds, with the request's list of headers.
size_t http_head_bytes(const http_head *h, const http_request *r);
// Makes it ready for the next request.
void http_head_clear(http_head *h);
void http_head_free(http_head *h);
