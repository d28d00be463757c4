#include "protocols/http/http_head.h"

#include <ctype.h>

// An idle connection keeps no more than this.
#define KEPT_BYTES 2048
// What RFC 3986 allows in a host and its port, beside letters and digits.
#define HOST_MARKS "-._~%!$&'()*+,;=:[]"

void http_head_add_target(http_head *h, bytes piece) {
    buffer_append(&h->text, piece);
    h->target_len += piece.len;
}

void http_head_add_name(http_head *h, bytes piece) {
    if (!h->lines.count || h->lines.items[h->lines.count - 1].has_value)
        ARRAY_PUSH(h->lines, (http_head_line){.start = h->text.len});
    char *name = buffer_extend(&h->text, piece.len);
    for (size_t i = 0; i < piece.len; i++)
        name[i] = (char)tolower((unsigned char)piece.ptr[i]);
    h->lines.items[h->lines.count - 1].name_len += piece.len;
}

void http_head_add_value(http_head *h, bytes piece) {
    http_head_line *line = &h->lines.items[h->lines.count - 1];
    buffer_append(&h->text, piece);
    line->value_len += piece.len;
    line->has_value = true;
}

// Returns the host of a request that was meant for a proxy, which has it before its path.
static bytes split_target(bytes target, http_request *r) {
    r->path = http_take_until(&target, '?');
    r->query = target;
    if (bytes_start_with(r->path, BYTES("/")) || !memmem(r->path.ptr, r->path.len, "://", 3))
        return NO_BYTES;
    bytes rest = r->path, host = NO_BYTES;
    for (int slashes = 0; slashes < 3; slashes++)
        host = http_take_until(&rest, '/');
    r->path = rest.len ? (bytes){rest.ptr - 1, rest.len + 1} : BYTES("/");
    return host;
}

static bool check_host(bytes host, fault *f) {
    for (size_t i = 0; i < host.len; i++)
        if (!isalnum((unsigned char)host.ptr[i]) &&
            !memchr(HOST_MARKS, host.ptr[i], strlen(HOST_MARKS)))
            return fault_set(f, FAULT_INVALID, "the Host must be a name or an address, and a port");
    return true;
}

// A proxy in front may have gone by the other one.
static bool check_repeat(const http_request *r, bytes name, fault *f) {
    bool single =
        bytes_equal(name, BYTES("host")) || bytes_equal(name, BYTES("transfer-encoding")) ||
        bytes_equal(name, BYTES("authorization")) || bytes_equal(name, BYTES("idempotency-key"));
    return !single || !http_header(r, name).ptr ||
           fault_set(f, FAULT_INVALID, "the request has more than one %.*s header",
                     BYTES_QUOTE(name));
}

static bool check_version(const http_request *r, const http_parser *parser, fault *f) {
    if (parser->http_major != 1)
        return fault_set(f, FAULT_INVALID,
                         "the request is HTTP/%d.%d, and the host speaks HTTP/1.1",
                         parser->http_major, parser->http_minor);
    if (parser->http_minor == 0)
        return !http_header(r, BYTES("transfer-encoding")).ptr ||
               fault_set(f, FAULT_INVALID, "HTTP/1.0 has no Transfer-Encoding: use HTTP/1.1");
    return http_header(r, BYTES("host")).ptr ||
           fault_set(f, FAULT_INVALID, "an HTTP/1.1 request must have a Host header");
}

bool http_head_finish(http_head *h, const http_parser *parser, http_request *r, fault *f) {
    const char *text = buffer_bytes(&h->text).ptr;
    bytes target_host = split_target((bytes){text, h->target_len}, r);
    for (size_t i = 0; i < h->lines.count; i++) {
        http_head_line line = h->lines.items[i];
        bytes name = {text + line.start, line.name_len};
        bytes content = {name.ptr + name.len, line.value_len};
        // The parser lets this pass, and a proxy in front may have read the header differently.
        if (memchr(name.ptr, ' ', name.len))
            return fault_set(f, FAULT_INVALID, "the header name '%.*s' has a space in it",
                             BYTES_QUOTE(name));
        while (content.len && isblank((unsigned char)content.ptr[content.len - 1]))
            content.len--;
        bool is_host = bytes_equal(name, BYTES("host"));
        if (is_host && target_host.ptr)
            content = target_host;
        if (!check_repeat(r, name, f) || (is_host && !check_host(content, f)))
            return false;
        ARRAY_PUSH(r->headers, (http_pair){name, content});
    }
    return check_version(r, parser, f);
}

size_t http_head_bytes(const http_head *h, const http_request *r) {
    return h->text.capacity + h->lines.capacity * sizeof *h->lines.items +
           r->headers.capacity * sizeof *r->headers.items;
}

void http_head_clear(http_head *h) {
    if (h->text.capacity > KEPT_BYTES)
        http_head_free(h);
    h->text.len = h->target_len = h->lines.count = 0;
}

void http_head_free(http_head *h) {
    buffer_free(&h->text);
    free(h->lines.items);
    *h = (http_head){0};
}
