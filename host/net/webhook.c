#include "net/webhook.h"

#include "base/limit.h"
#include "net/http_send.h"

#include <stdio.h>

typedef struct {
    char *path, *destination;
} route;

static ARRAY(route) routes;

void webhook_add(bytes path, bytes destination) {
    ARRAY_PUSH(routes, (route){memory_text(path), memory_text(destination)});
}

void webhook_clear(void) {
    for (size_t i = 0; i < routes.count; i++) {
        free(routes.items[i].path);
        free(routes.items[i].destination);
    }
    free(routes.items);
    memset(&routes, 0, sizeof routes);
}

bool webhook_admit(http_request *r, fault *f) {
    buffer scratch = {0};
    bytes path = http_decode_path(r->path, &scratch);
    size_t i = 0;
    while (i < routes.count && !bytes_equal(path, bytes_of(routes.items[i].path)))
        i++;
    buffer_free(&scratch);
    if (i == routes.count)
        return fault_set(f, FAULT_NOT_FOUND, "there is no webhook at %.*s", BYTES_QUOTE(r->path));
    snprintf(r->destination, sizeof r->destination, "%s", routes.items[i].destination);
    r->body_limit = limits.body_bytes;
    return true;
}

static bool is_credential(bytes name) {
    return bytes_equal(name, BYTES("authorization")) || bytes_equal(name, BYTES("cookie")) ||
           bytes_equal(name, BYTES("proxy-authorization"));
}

// The sender is unknown, so its headers are properties and nothing else: none may set a priority,
// a delay or a reply-to. Nor may it set a dedup id, which could suppress a genuine message.
void webhook_send(http_request *r, broker *b) {
    draft d = {0};
    draft_begin(&d);
    draft_field(&d, FIELD_DESTINATION, bytes_of(r->destination));
    draft_field(&d, FIELD_CONTENT_TYPE, http_header(r, BYTES("content-type")));
    for (size_t i = 0; i < r->headers.count; i++) {
        http_pair header = r->headers.items[i];
        if (!is_credential(header.name))
            draft_property(&d, header.name, (value){.type = VALUE_TEXT, .text = header.value});
    }
    http_send_draft(r, b, &d);
    draft_free(&d);
}
