#include "protocols/http/http_head.h"

#include <ctype.h>

// An idle connection keeps no more than this.
#define KEPT_BYTES 2048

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

static void split_target(bytes target, http_request *r) {
    r->path = http_take_until(&target, '?');
    r->query = target;
    // A request meant for a proxy has a scheme and a host before its path.
    if (!bytes_start_with(r->path, BYTES("/")) && memmem(r->path.ptr, r->path.len, "://", 3)) {
        bytes rest = r->path;
        for (int slashes = 0; slashes < 3; slashes++)
            http_take_until(&rest, '/');
        r->path = rest.len ? (bytes){rest.ptr - 1, rest.len + 1} : BYTES("/");
    }
}

bool http_head_finish(http_head *h, http_request *r, fault *f) {
    const char *text = buffer_bytes(&h->text).ptr;
    split_target((bytes){text, h->target_len}, r);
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
        ARRAY_PUSH(r->headers, (http_pair){name, content});
    }
    return true;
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
