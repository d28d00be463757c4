#include "protocols/http/http_reply.h"

#include "message/header.h"

#include <event2/http.h>
#include <inttypes.h>

typedef struct {
    http_request *request;
    reply_queue *queue;
    int64_t timeout_ms;
} awaited_reply;

static void append_encoded(buffer *out, bytes text) {
    char *encoded = evhttp_uriencode(text.ptr, (ev_ssize_t)text.len, 0);
    if (!encoded)
        abort();
    buffer_append(out, bytes_of(encoded));
    free(encoded);
}

static void append_parameter(buffer *out, bytes name, bytes text) {
    if (!text.ptr)
        return;
    buffer_put(out, '&');
    append_encoded(out, name);
    buffer_put(out, '=');
    append_encoded(out, text);
}

// They go as a query would carry them, so no name or value can disturb the response.
static void append_headers(buffer *out, const message *m) {
    char id[MESSAGE_ID_SIZE], scratch[VALUE_TEXT_SIZE];
    buffer_append(out, BYTES("Moonbean-Headers: message-id="));
    append_encoded(out, message_id_text(m, id));
    append_parameter(out, HEADER_TEXT(FIELD_CORRELATION_ID),
                     message_field(m, FIELD_CORRELATION_ID));
    append_parameter(out, BYTES("type"), message_field(m, FIELD_TYPE));
    bytes name;
    value v;
    for (size_t cursor = 0; message_next_property(m, &cursor, &name, &v);)
        append_parameter(out, name, value_text(v, scratch));
    buffer_append(out, BYTES("\r\nContent-Security-Policy: sandbox\r\n"));
}

static bytes content_type_of(const message *m) {
    bytes type = message_field(m, FIELD_CONTENT_TYPE);
    bool printable = type.len > 0;
    for (size_t i = 0; i < type.len; i++)
        printable = printable && type.ptr[i] >= ' ' && type.ptr[i] <= '~';
    return printable ? type : BYTES("application/octet-stream");
}

static void respond(void *user, const message *m) {
    awaited_reply *w = user;
    buffer text = {0};
    if (m) {
        append_headers(&text, m);
        http_respond(w->request, &(http_response){HTTP_STATUS_OK, content_type_of(m),
                                                  buffer_bytes(&text), message_body(m)});
    } else {
        buffer_printf(&text, "the message was sent, but no reply came within %" PRId64 " ms",
                      w->timeout_ms);
        buffer_put(&text, '\0');
        http_refuse(w->request, HTTP_STATUS_GATEWAY_TIMEOUT, "timeout", text.ptr, NO_BYTES);
    }
    buffer_free(&text);
    free(w);
}

static void abandon(http_request *r) {
    awaited_reply *w = r->user;
    reply_queue_close(w->queue);
    free(w);
    http_refuse(r, HTTP_STATUS_GATEWAY_TIMEOUT, "timeout",
                "the message was sent, but the connection is closing before its reply came",
                NO_BYTES);
}

void http_reply_await(http_request *r, reply_queue *q, int64_t timeout_ms) {
    awaited_reply *w = NEW(awaited_reply);
    *w = (awaited_reply){r, q, timeout_ms};
    r->user = w;
    reply_queue_await(q, timeout_ms, respond, w);
    http_on_abandon(r, abandon);
}
