#include "protocols/nng/nng_client.h"

#include "base/clock.h"
#include "message/header.h"
#include "protocols/nng/nng_link.h"

#include <inttypes.h>
#include <stdio.h>

#define BATCH_BYTES ((size_t)512 << 10)

typedef struct {
    buffer frames;
    ARRAY(size_t) ends; // of each frame
} request_batch;

struct nng_client {
    nng_link *link;
    char *url, *token;
    char id[40]; // starts with the time, as the host stores ordered ids fastest
    uint64_t requests, confirmed;
    buffer headers;
    request_batch filling, flying;
    frame_parser parser;
    bool failed; // for good, as `failure` explains
    fault failure;
};

// Requests the frames of `flying` from `first` to just before `end`.
static void request(nng_client *c, size_t first, size_t end) {
    char id[sizeof c->id + 16];
    snprintf(id, sizeof id, "%s-%010" PRIx64, c->id, ++c->requests);
    buffer connect = {0};
    frame_writer w = frame_begin(&connect, STOMP_1_2, BYTES("CONNECT"));
    frame_put(w, BYTES("passcode"), bytes_of(c->token));
    frame_put(w, HEADER_TEXT(FIELD_DEDUP_ID), bytes_of(id));
    frame_end(w);
    size_t start = first ? c->flying.ends.items[first - 1] : 0;
    size_t length = c->flying.ends.items[end - 1] - start;
    nng_link_request(c->link, buffer_bytes(&connect),
                     (bytes){c->flying.frames.ptr + start, length});
    buffer_free(&connect);
}

typedef enum { REPLY_MISSING, REPLY_REFUSED, REPLY_CONFIRMED } reply_kind;

static reply_kind in_doubt(nng_client *c, const fault *why) {
    fault_set(&c->failure, why->code, "%s; the host may or may not have the unconfirmed messages",
              why->text);
    return REPLY_MISSING;
}

static reply_kind await_reply(nng_client *c) {
    bytes text;
    bool repeated;
    fault why;
    if (!nng_link_await(c->link, &text, &repeated, &why))
        return in_doubt(c, &why);
    frame reply;
    bool framed = frame_parse(&c->parser, &text, true, &reply, &why) == FRAME_READY;
    if (framed && bytes_equal(reply.command, BYTES("RECEIPT")))
        return REPLY_CONFIRMED;
    if (!framed || !bytes_equal(reply.command, BYTES("ERROR"))) {
        fault_set(&c->failure, FAULT_INVALID, "%s is not a Moonbean host", c->url);
        return REPLY_MISSING;
    }
    frame_read_error(&reply, &why);
    // An earlier attempt may have been stored, unless the request itself is at fault. Its halves,
    // under new ids, would then be duplicates.
    if (repeated && why.code != FAULT_INVALID && why.code != FAULT_TOO_LARGE)
        return in_doubt(c, &why);
    c->failure = why;
    return REPLY_REFUSED;
}

// Waits for the batch in flight. A refused request has no effect, so halving it finds the culprit,
// or else a size that the host has room for.
static bool land(nng_client *c) {
    size_t count = c->flying.ends.count;
    for (size_t first = 0, span = count; first < count;) {
        reply_kind kind = await_reply(c);
        if (kind == REPLY_MISSING || (kind == REPLY_REFUSED && span == 1))
            return false;
        if (kind == REPLY_CONFIRMED) {
            c->confirmed += span;
            first += span;
            span = span < count - first ? span : count - first;
        } else {
            span /= 2;
        }
        if (first < count)
            request(c, first, first + span);
    }
    c->flying.frames.len = c->flying.ends.count = 0;
    return true;
}

static bool launch(nng_client *c) {
    if (!land(c))
        return false;
    request_batch emptied = c->flying;
    c->flying = c->filling;
    c->filling = emptied;
    if (c->flying.ends.count)
        request(c, 0, c->flying.ends.count);
    return true;
}

static bool report(const nng_client *c, fault *f) {
    if (c->failed)
        *f = c->failure;
    return !c->failed;
}

frame_writer nng_client_headers(nng_client *c) {
    c->headers.len = 0;
    return frame_begin(&c->headers, STOMP_1_2, BYTES("SEND"));
}

bool nng_client_send(nng_client *c, bytes body, fault *f) {
    buffer *frames = &c->filling.frames;
    if (!c->failed && frames->len && frames->len + body.len > BATCH_BYTES)
        c->failed = !launch(c);
    if (!c->failed) {
        buffer_append(frames, buffer_bytes(&c->headers));
        frame_end_with((frame_writer){frames, STOMP_1_2}, body);
        ARRAY_PUSH(c->filling.ends, frames->len);
    }
    return report(c, f);
}

bool nng_client_flush(nng_client *c, fault *f) {
    c->failed = c->failed || !launch(c) || !land(c);
    return report(c, f);
}

uint64_t nng_client_confirmed(const nng_client *c) {
    return c->confirmed;
}

nng_client *nng_client_open(const nng_client_options *options, fault *f) {
    nng_link *link = nng_link_open(options->url, options->ca_path, options->timeout_ms, f);
    if (!link)
        return NULL;
    nng_client *c = NEW(nng_client);
    c->link = link;
    c->url = memory_text(bytes_of(options->url));
    c->token = memory_text(bytes_of(options->token));
    uint64_t unique;
    arc4random_buf(&unique, sizeof unique);
    snprintf(c->id, sizeof c->id, "%012" PRIx64 "-%016" PRIx64, (uint64_t)clock_wall_ms(), unique);
    nng_client_headers(c);
    return c;
}

static void free_batch(request_batch *b) {
    buffer_free(&b->frames);
    free(b->ends.items);
}

void nng_client_close(nng_client *c) {
    if (!c)
        return;
    nng_link_close(c->link);
    free_batch(&c->filling);
    free_batch(&c->flying);
    buffer_free(&c->headers);
    frame_parser_free(&c->parser);
    free(c->url);
    free(c->token);
    free(c);
}
