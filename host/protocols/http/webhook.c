#include "protocols/http/webhook.h"

#include "base/clock.h"
#include "base/limit.h"
#include "base/log.h"
#include "protocols/http/http_send.h"

#include <inttypes.h>

#define REFUSAL_LOG_INTERVAL_NS (1000 * NS_PER_MS)

static webhook_list webhooks;

void webhook_replace(webhook_list list) {
    for (size_t i = 0; i < webhooks.count; i++) {
        webhook *w = &webhooks.items[i];
        for (size_t key = 0; key < w->keys.count; key++)
            buffer_free(&w->keys.items[key]);
        free(w->keys.items);
        free(w->path);
        free(w->destination);
    }
    free(webhooks.items);
    webhooks = list;
}

// This and the next two answer the request if they fail.
static webhook *find(http_request *r) {
    buffer scratch = {0};
    bytes path = http_decode_path(r->path, &scratch);
    size_t i = 0;
    while (i < webhooks.count && !bytes_equal(path, bytes_of(webhooks.items[i].path)))
        i++;
    buffer_free(&scratch);
    if (i < webhooks.count)
        return &webhooks.items[i];
    fault f;
    fault_set(&f, FAULT_NOT_FOUND, "there is no webhook at %.*s", BYTES_QUOTE(r->path));
    http_refuse_fault(r, &f);
    return NULL;
}

// Some senders try the address with HEAD before they accept it.
static bool carries_message(const webhook *w, http_request *r) {
    if (r->method == HTTP_POST || (r->method == HTTP_GET && w->reply_timeout_ms))
        return true;
    if (r->method == HTTP_HEAD)
        http_respond(r, &(http_response){.status = HTTP_STATUS_OK, BYTES("application/json")});
    else
        http_refuse_method(r, w->reply_timeout_ms ? "GET, HEAD, POST" : "HEAD, POST");
    return false;
}

// A flood of forgeries must not use up the log's allowance of warnings.
static void log_refusal(webhook *w, const fault *why) {
    int64_t now_ns = clock_monotonic_ns();
    if (now_ns < w->quiet_until_ns) {
        w->unlogged++;
        return;
    }
    if (w->unlogged)
        log_warn("refused %" PRIu64 " more requests to the webhook %s", w->unlogged, w->path);
    log_warn("refused a request to the webhook %s: %s", w->path, why->text);
    w->unlogged = 0;
    w->quiet_until_ns = now_ns + REFUSAL_LOG_INTERVAL_NS;
}

static bool verify(webhook *w, http_request *r, buffer *identity) {
    fault f;
    if (webhook_verify(w->scheme, w->keys.items, w->keys.count, r, identity, &f))
        return true;
    log_refusal(w, &f);
    if (f.code == FAULT_DENIED)
        http_refuse(r, HTTP_STATUS_UNAUTHORIZED, fault_name(f.code), f.text,
                    webhook_scheme_challenge(w->scheme));
    else
        http_refuse_fault(r, &f);
    return false;
}

bool webhook_admit(http_request *r) {
    webhook *w = find(r);
    if (!w || !carries_message(w, r) ||
        (w->scheme && webhook_scheme_is_password(w->scheme) && !verify(w, r, NULL)))
        return false;
    r->body_limit = limits.body_bytes;
    return true;
}

static bool is_credential(bytes name) {
    return bytes_equal(name, BYTES("authorization")) || bytes_equal(name, BYTES("cookie")) ||
           bytes_equal(name, BYTES("proxy-authorization"));
}

static void add_text(draft *d, bytes name, bytes text) {
    draft_property(d, name, (value){.type = VALUE_TEXT, .text = text});
}

// Returns the parameter that it left out, with its name.
static bytes add_query(draft *d, bytes query, bytes secret_name) {
    buffer kept = {0};
    bytes secret = NO_BYTES;
    while (secret_name.ptr && query.len) {
        bytes parameter = http_take_until(&query, '&'), rest = parameter;
        if (bytes_equal(http_take_until(&rest, '='), secret_name)) {
            secret = secret.ptr ? secret : parameter;
            continue;
        }
        if (kept.len)
            buffer_put(&kept, '&');
        buffer_append(&kept, parameter);
    }
    add_text(d, BYTES("webhookQuery"), secret_name.ptr ? buffer_bytes(&kept) : query);
    buffer_free(&kept);
    return secret;
}

// Proxies repeat the URL, with its secret, in headers such as X-Original-URI. A header that comes
// more than once is one list.
static void add_headers(draft *d, http_request *r, bytes secret) {
    named_bytes_sort(r->headers.items, r->headers.count);
    buffer list = {0};
    for (size_t i = 0; i < r->headers.count; i++) {
        const http_pair *h = &r->headers.items[i];
        buffer_append(&list, h->value);
        if (i + 1 < r->headers.count && bytes_equal(h->name, h[1].name)) {
            buffer_append(&list, BYTES(", "));
            continue;
        }
        bytes text = buffer_bytes(&list);
        if (!is_credential(h->name) &&
            !(secret.ptr && memmem(text.ptr, text.len, secret.ptr, secret.len)))
            add_text(d, h->name, text);
        list.len = 0;
    }
    buffer_free(&list);
}

// Headers are properties and nothing else: none may set a priority, a delay or a reply-to. Nor may
// one set a dedup id, which could suppress a genuine message. Their names are in lower case, so
// none can pass for the webhook's own properties.
static void describe(const webhook *w, http_request *r, draft *d) {
    draft_begin(d);
    draft_field(d, FIELD_DESTINATION, bytes_of(w->destination));
    draft_field(d, FIELD_CONTENT_TYPE, http_header(r, BYTES("content-type")));
    if (w->max_bytes)
        draft_field(d, FIELD_QUOTA, bytes_of(w->path));
    add_text(d, BYTES("webhookMethod"), bytes_of(http_method_str(r->method)));
    add_text(d, BYTES("webhookPath"), bytes_of(w->path));
    bytes secret_name = w->scheme ? webhook_scheme_parameter(w->scheme) : NO_BYTES;
    add_headers(d, r, add_query(d, r->query, secret_name));
}

// A reload may have changed the webhook since the request was admitted.
void webhook_send(http_request *r, broker *b) {
    webhook *w = find(r);
    buffer identity = {0};
    if (!w || !carries_message(w, r) || (w->scheme && !verify(w, r, &identity)))
        return;
    if (identity.len) // two senders may share a destination, and an id
        buffer_append(&identity, bytes_of(w->path));
    draft d = {0};
    describe(w, r, &d);
    http_send_draft(r, b, &d,
                    &(http_send_terms){.dedup_id = {identity.ptr, identity.len},
                                       .quota_bytes = w->max_bytes,
                                       .reply_timeout_ms = w->reply_timeout_ms});
    draft_free(&d);
    buffer_free(&identity);
}
