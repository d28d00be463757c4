#include "protocols/http/http_request.h"

#include "base/limit.h"
#include "base/utf8.h"

#include <event2/http.h>
#include <stdio.h>
#include <strings.h>

bytes http_header(const http_request *r, bytes name) {
    for (size_t i = 0; i < r->headers.count; i++)
        if (bytes_equal(r->headers.items[i].name, name))
            return r->headers.items[i].value;
    return NO_BYTES;
}

bytes http_credentials(const http_request *r, bytes scheme) {
    bytes text = http_header(r, BYTES("authorization"));
    if (!text.ptr || !http_token_is(http_take_until(&text, ' '), scheme))
        return NO_BYTES;
    while (text.len && text.ptr[0] == ' ')
        text = bytes_after(text, 1);
    return text;
}

bool http_token_is(bytes text, bytes word) {
    return text.len == word.len && strncasecmp(text.ptr, word.ptr, word.len) == 0;
}

static bool has_escapes(bytes text) {
    return memchr(text.ptr, '%', text.len) || memchr(text.ptr, '+', text.len);
}

static size_t append_decoded(buffer *out, bytes text, bool plus_is_space) {
    size_t length = 0;
    char *encoded = memory_text(text);
    char *decoded = evhttp_uridecode(encoded, plus_is_space, &length);
    if (!decoded)
        abort();
    buffer_append(out, (bytes){decoded, length});
    free(decoded);
    free(encoded);
    return length;
}

bytes http_decode_path(bytes text, buffer *scratch) {
    if (!has_escapes(text))
        return text;
    scratch->len = 0;
    append_decoded(scratch, text, false);
    return buffer_bytes(scratch);
}

bytes http_take_until(bytes *text, char separator) {
    const char *found = memchr(text->ptr, separator, text->len);
    bytes taken = {text->ptr, found ? (size_t)(found - text->ptr) : text->len};
    *text = bytes_after(*text, taken.len + (found ? 1 : 0));
    return taken;
}

bool http_next_parameter(bytes *query, buffer *scratch, http_pair *parameter) {
    bytes text = NO_BYTES;
    while (query->len && !text.len)
        text = http_take_until(query, '&');
    if (!text.len)
        return false;
    bool escaped = has_escapes(text);
    bytes name = http_take_until(&text, '=');
    *parameter = (http_pair){name, text};
    if (escaped) {
        scratch->len = 0;
        size_t name_len = append_decoded(scratch, name, true);
        append_decoded(scratch, text, true);
        bytes both = buffer_bytes(scratch);
        *parameter = (http_pair){{both.ptr, name_len}, bytes_after(both, name_len)};
    }
    return true;
}

// An error quotes what the peer sent, which need not be UTF-8.
static void append_json_text(buffer *out, bytes text) {
    while (text.len) {
        size_t length = utf8_length(text);
        unsigned char first = (unsigned char)text.ptr[0];
        if (first == '"' || first == '\\')
            buffer_put(out, '\\');
        if (length == 0 || first < ' ')
            buffer_printf(out, "\\u%04x", length ? first : 0xFFFD);
        else
            buffer_append(out, (bytes){text.ptr, length});
        text = bytes_after(text, length ? length : 1);
    }
}

void http_refuse(http_request *r, enum http_status status, const char *code, const char *text,
                 bytes headers) {
    buffer body = {0};
    buffer_append(&body, BYTES("{\"error\":\""));
    append_json_text(&body, bytes_of(text));
    buffer_printf(&body, "\",\"code\":\"%s\"}\n", code);
    http_respond(r,
                 &(http_response){status, BYTES("application/json"), headers, buffer_bytes(&body)});
    buffer_free(&body);
}

// There is no default, so that the compiler asks for each new code.
static enum http_status status_of(fault_code code) {
    switch (code) {
    case FAULT_INVALID:
        return HTTP_STATUS_BAD_REQUEST;
    case FAULT_TOO_LARGE:
        return HTTP_STATUS_PAYLOAD_TOO_LARGE;
    case FAULT_DENIED:
        return HTTP_STATUS_FORBIDDEN;
    case FAULT_NOT_FOUND:
        return HTTP_STATUS_NOT_FOUND;
    case FAULT_CONFLICT:
        return HTTP_STATUS_CONFLICT;
    case FAULT_FULL:
    case FAULT_OVER_QUOTA:
        return HTTP_STATUS_TOO_MANY_REQUESTS;
    case FAULT_NO_SPACE:
        return HTTP_STATUS_INSUFFICIENT_STORAGE;
    case FAULT_UNAVAILABLE:
        return HTTP_STATUS_SERVICE_UNAVAILABLE;
    case FAULT_NONE:
    case FAULT_DAMAGED:
    case FAULT_SYSTEM:
        break;
    }
    return HTTP_STATUS_INTERNAL_SERVER_ERROR;
}

void http_refuse_fault(http_request *r, const fault *f) {
    enum http_status status = status_of(f->code);
    bool passing = status == HTTP_STATUS_TOO_MANY_REQUESTS ||
                   status == HTTP_STATUS_INSUFFICIENT_STORAGE ||
                   status == HTTP_STATUS_SERVICE_UNAVAILABLE;
    http_refuse(r, status, fault_name(f->code), f->text,
                passing ? BYTES("Retry-After: 1\r\n") : NO_BYTES);
}

void http_refuse_method(http_request *r, const char *allowed) {
    char text[128], header[64];
    snprintf(text, sizeof text, "%s is not allowed here: use %s", http_method_str(r->method),
             allowed);
    snprintf(header, sizeof header, "Allow: %s\r\n", allowed);
    http_refuse(r, HTTP_STATUS_METHOD_NOT_ALLOWED, "invalid", text, bytes_of(header));
}

void http_refuse_size(http_request *r) {
    fault f;
    fault_set(&f, FAULT_TOO_LARGE, "the body is larger than the limit of %zu bytes", r->body_limit);
    http_refuse_fault(r, &f);
}

void http_refuse_malformed(http_request *r, enum http_errno error) {
    char text[128];
    if (error == HPE_HEADER_OVERFLOW) {
        snprintf(text, sizeof text, "the URL and headers are larger than the limit of %zu bytes",
                 limits.header_bytes);
        http_refuse(r, HTTP_STATUS_REQUEST_HEADER_FIELDS_TOO_LARGE, "too_large", text, NO_BYTES);
    } else {
        snprintf(text, sizeof text, "this is not an HTTP/1.1 request: %s",
                 http_errno_description(error));
        http_refuse(r, HTTP_STATUS_BAD_REQUEST, "invalid", text, NO_BYTES);
    }
}
