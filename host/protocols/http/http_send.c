#include "protocols/http/http_send.h"

#include "base/decimal.h"
#include "base/limit.h"
#include "base/position.h"
#include "base/text_lines.h"
#include "message/header.h"
#include "protocols/http/http_reply.h"
#include "session/confirmation.h"

#include <assert.h>
#include <stdio.h>

#define REPLY_TIMEOUT_MAX_MS 3600000

// A request whose messages await their commit.
typedef struct {
    http_request *request;
    confirmation confirmation;
    size_t count;
    char id[MESSAGE_ID_SIZE]; // empty for a batch, and for a message that may be a duplicate
    reply_queue *reply;
    int64_t reply_timeout_ms;
    enum http_status status; // of the answer, if that is not a reply
    uint64_t quota_bytes;
    bool repeated;
} sending;

// What a request asks for, beyond its messages' headers.
typedef struct {
    buffer dedup_id;
    uint64_t reply_timeout_ms;
} send_options;

typedef ARRAY(message *) message_list;

bool http_send_is_path(bytes path) {
    return bytes_start_with(path, BYTES(QUEUE_PREFIX)) ||
           bytes_start_with(path, BYTES(TOPIC_PREFIX)) ||
           bytes_start_with(path, BYTES(TEMPORARY_PREFIX));
}

static bool is_batch(const http_request *r) {
    static const char *const types[] = {"application/jsonl", "application/x-ndjson",
                                        "application/ndjson", "application/jsonlines",
                                        "application/x-jsonlines"};
    bytes type = http_header(r, BYTES("content-type"));
    size_t length = 0;
    while (length < type.len && type.ptr[length] != ';' && type.ptr[length] != ' ')
        length++;
    for (size_t i = 0; i < COUNT_OF(types); i++)
        if (http_token_is((bytes){type.ptr, length}, bytes_of(types[i])))
            return true;
    return false;
}

bool http_send_admit(http_request *r, fault *f) {
    buffer decoded = {0};
    char scratch[DESTINATION_SIZE];
    bytes name;
    bool admitted =
        destination_parse(http_decode_path(r->path, &decoded), false, scratch, &name, f) &&
        access_allows(&r->pass, ACCESS_SEND, name, f);
    if (admitted)
        *(char *)mempcpy(r->destination, name.ptr, name.len) = '\0';
    buffer_free(&decoded);
    r->body_limit = is_batch(r) ? limits.batch_bytes : limits.body_bytes;
    return admitted;
}

static void acknowledge(const sending *s) {
    char text[96];
    bytes body = {text, 0};
    if (s->id[0])
        body.len = stpcpy(stpcpy(stpcpy(text, "{\"count\":1,\"id\":\""), s->id), "\"}\n") - text;
    else
        body.len = snprintf(text, sizeof text, "{\"count\":%zu}\n", s->count);
    http_respond(s->request, &(http_response){s->status, BYTES("application/json"), .body = body});
}

static void committed(confirmation *c, const commit_proof *proof) {
    assert(proof);
    sending *s = CONTAINER_OF(c, sending, confirmation);
    if (s->reply && !s->repeated) {
        http_reply_await(s->request, s->reply, s->reply_timeout_ms);
    } else {
        reply_queue_close(s->reply);
        acknowledge(s);
    }
    free(s);
}

static void fail(sending *s, const fault *why) {
    reply_queue_close(s->reply);
    http_refuse_fault(s->request, why);
    free(s);
}

static void refused(confirmation *c, const fault *why) {
    fail(CONTAINER_OF(c, sending, confirmation), why);
}

static sending *begin(http_request *r) {
    sending *s = NEW(sending);
    *s = (sending){.request = r,
                   .confirmation = {.committed = committed, .refused = refused},
                   .status = HTTP_STATUS_ACCEPTED};
    return s;
}

// Takes the messages, whatever the result.
static void submit(sending *s, broker *b, message **messages, size_t count, bytes dedup_id) {
    fault f;
    s->count = count;
    buffer_free(&s->request->body);
    submission work = {.messages = messages,
                       .message_count = count,
                       .dedup_id = dedup_id,
                       .repeated = &s->repeated,
                       .quota_bytes = s->quota_bytes};
    if (!confirmation_submit(&s->confirmation, b, work, NULL, &f)) {
        for (size_t i = 0; i < count; i++)
            free(messages[i]);
        fail(s, &f);
    }
}

static void submit_one(sending *s, broker *b, message *m, bytes dedup_id) {
    if (!dedup_id.ptr && !message_has(m, FIELD_DEDUP_ID))
        message_id_text(m, s->id);
    submit(s, b, &m, 1, dedup_id);
}

static message *make_single(sending *s, broker *b, draft *d, int64_t reply_timeout_ms, fault *f) {
    if (reply_timeout_ms) {
        s->reply_timeout_ms = reply_timeout_ms;
        s->reply = reply_queue_open(b, "http", f);
        if (!s->reply)
            return NULL;
        draft_field(d, FIELD_REPLY_TO, reply_queue_name(s->reply));
    }
    return draft_finish(d, buffer_bytes(&s->request->body), f);
}

void http_send_draft(http_request *r, broker *b, draft *d, const http_send_terms *terms) {
    sending *s = begin(r);
    s->status = HTTP_STATUS_OK;
    s->quota_bytes = terms->quota_bytes;
    fault f;
    message *m = make_single(s, b, d, terms->reply_timeout_ms, &f);
    if (m)
        submit_one(s, b, m, terms->dedup_id);
    else
        fail(s, &f);
}

static bool read_parameter(http_pair parameter, draft *d, send_options *options, fault *f) {
    bytes name = parameter.name, text = parameter.value;
    if (header_find(name) == FIELD_DEDUP_ID) {
        if (!options->dedup_id.len)
            buffer_append(&options->dedup_id, text);
        return true;
    }
    if (header_find(name) == FIELD_DESTINATION)
        return fault_set(f, FAULT_INVALID, "destination: the path already names it");
    if (!bytes_equal(name, BYTES("reply-timeout")))
        return draft_header(d, name, text, f);
    uint64_t *timeout_ms = &options->reply_timeout_ms;
    return (decimal_read_digits(text, timeout_ms) && *timeout_ms &&
            *timeout_ms <= REPLY_TIMEOUT_MAX_MS) ||
           fault_set(f, FAULT_INVALID, "reply-timeout: expected 1 to %d milliseconds, got '%.*s'",
                     REPLY_TIMEOUT_MAX_MS, BYTES_QUOTE(text));
}

static bool read_query(const http_request *r, draft *d, send_options *options, fault *f) {
    buffer scratch = {0};
    bytes query = r->query;
    bool valid = true;
    for (http_pair parameter; valid && http_next_parameter(&query, &scratch, &parameter);)
        valid = read_parameter(parameter, d, options, f);
    buffer_free(&scratch);
    if (!options->dedup_id.len)
        buffer_append(&options->dedup_id, http_header(r, BYTES("idempotency-key")));
    return valid;
}

static bool is_made_of(bytes line, bytes characters) {
    for (size_t i = 0; i < line.len; i++)
        if (!memchr(characters.ptr, line.ptr[i], characters.len))
            return false;
    return true;
}

static bool is_fit(const char *problem, fault *f) {
    return !problem || fault_set(f, FAULT_INVALID, "the batch %s", problem);
}

// Each message counts with its headers, which bounds what many short lines can cost.
static bool split_lines(bytes text, draft *d, message_list *list, fault *f) {
    size_t total_bytes = 0;
    for (size_t number = 1; text.len; number++) {
        // Files that were joined each bring their own byte order mark.
        bytes line = position_skip_bom(http_take_until(&text, '\n'));
        while (line.len && line.ptr[line.len - 1] == '\r')
            line.len--;
        if (is_made_of(line, BYTES(" \t")))
            continue;
        if (!list->count && !is_fit(text_lines_first_problem(line), f))
            return false;
        fault why;
        message *m = draft_finish(d, line, &why);
        if (!m)
            return fault_set(f, why.code, "line %zu: %s", number, why.text);
        ARRAY_PUSH(*list, m);
        total_bytes += m->fields_len + m->body_len;
        if (total_bytes > limits.batch_bytes)
            return fault_set(f, FAULT_TOO_LARGE,
                             "line %zu: with each message's headers, the batch is larger than the "
                             "limit of %zu bytes",
                             number, limits.batch_bytes);
    }
    return true;
}

static bool make_batch(http_request *r, draft *d, const send_options *options, message_list *list,
                       fault *f) {
    if (options->reply_timeout_ms)
        return fault_set(f, FAULT_INVALID, "reply-timeout: a batch cannot wait for a reply");
    draft_field(d, FIELD_CONTENT_TYPE, BYTES("application/json"));
    return is_fit(text_lines_file_problem(buffer_bytes(&r->body)), f) &&
           split_lines(buffer_bytes(&r->body), d, list, f) &&
           (!list->count || access_allows_message(&r->pass, list->items[0], f));
}

static void send_batch(sending *s, broker *b, draft *d, const send_options *options) {
    message_list list = {0};
    fault f;
    if (make_batch(s->request, d, options, &list, &f)) {
        submit(s, b, list.items, list.count, (bytes){options->dedup_id.ptr, options->dedup_id.len});
    } else {
        for (size_t i = 0; i < list.count; i++)
            free(list.items[i]);
        fail(s, &f);
    }
    free(list.items);
}

static bool check_single(sending *s, const message *m, fault *f) {
    if (s->reply && !bytes_equal(message_field(m, FIELD_REPLY_TO), reply_queue_name(s->reply)))
        return fault_set(f, FAULT_INVALID, "give reply-to or reply-timeout, not both");
    return access_allows_message(&s->request->pass, m, f);
}

static void send_single(sending *s, broker *b, draft *d, const send_options *options) {
    draft_field(d, FIELD_CONTENT_TYPE, http_header(s->request, BYTES("content-type")));
    draft_field(d, FIELD_DEDUP_ID, buffer_bytes(&options->dedup_id));
    fault f;
    message *m = make_single(s, b, d, (int64_t)options->reply_timeout_ms, &f);
    if (m && check_single(s, m, &f)) {
        submit_one(s, b, m, NO_BYTES);
    } else {
        free(m);
        fail(s, &f);
    }
}

void http_send(http_request *r, broker *b) {
    draft d = {0};
    send_options options = {0};
    fault f;
    draft_begin(&d);
    draft_field(&d, FIELD_DESTINATION, bytes_of(r->destination));
    if (!read_query(r, &d, &options, &f))
        http_refuse_fault(r, &f);
    else if (is_batch(r))
        send_batch(begin(r), b, &d, &options);
    else
        send_single(begin(r), b, &d, &options);
    buffer_free(&options.dedup_id);
    draft_free(&d);
}
