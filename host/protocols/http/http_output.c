#include "protocols/http/http_output.h"

void http_output_add_body(http_output *o, bytes body, buffer *holder) {
    if (holder->len > HTTP_KEPT_BYTES) {
        o->next = *holder;
        *holder = (buffer){0};
    } else {
        buffer_append(&o->text, body);
    }
}

ssize_t http_output_write(http_output *o, stream *to) {
    fault f;
    ssize_t sent = stream_write(to, bytes_after(buffer_bytes(&o->text), o->sent), &f);
    if (sent < 0 || (o->sent += (size_t)sent) < o->text.len)
        return sent;
    o->sent = 0;
    http_buffer_empty(&o->text);
    if (o->next.len) {
        buffer_free(&o->text);
        o->text = o->next;
        o->next = (buffer){0};
    }
    return sent;
}

size_t http_output_capacity(const http_output *o) {
    return o->text.capacity + o->next.capacity;
}

void http_output_free(http_output *o) {
    buffer_free(&o->text);
    buffer_free(&o->next);
}
