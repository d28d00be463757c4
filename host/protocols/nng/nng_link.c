#include "protocols/nng/nng_link.h"

#include "base/log.h"
#include "base/memory.h"
#include "net/stream.h"
#include "protocols/nng/nng_wire.h"

#include <endian.h>
#include <poll.h>

#define REDIAL_MS 50
// A restart of the host ends a connection once. So many ends mean that it will not take a request.
#define ATTEMPTS_MAX 5
#define REPLY_BYTES_MAX ((size_t)32 << 20)
#define REQUEST_ID_BIT (UINT32_C(1) << 31)

typedef enum {
    STEP_DONE,
    STEP_DROPPED, // the connection is gone, and another may do better
    STEP_FAILED,
} step;

struct nng_link {
    char *url, *ca_path;
    port_address address;
    int timeout_ms;
    stream stream;
    buffer in, request;
    uint32_t requests, id; // the id is as on the wire
    unsigned attempts;     // at the present request
    step sent;             // how the last attempt went, with `trouble`
    fault trouble;
};

static step wait_for(nng_link *link, short events, fault *f) {
    if (stream_await(&link->stream, events, link->timeout_ms))
        return STEP_DONE;
    fault_set(f, FAULT_UNAVAILABLE, "the host at %s has not answered in %d ms", link->url,
              link->timeout_ms);
    return STEP_FAILED;
}

static step write_all(nng_link *link, bytes rest, fault *f) {
    while (rest.len) {
        ssize_t put = stream_write(&link->stream, rest, f);
        if (put < 0)
            return STEP_DROPPED;
        rest = bytes_after(rest, (size_t)put);
        if (!put && wait_for(link, POLLOUT, f) != STEP_DONE)
            return STEP_FAILED;
    }
    return STEP_DONE;
}

static step read_more(nng_link *link, fault *f) {
    if (wait_for(link, link->stream.needs_write ? POLLOUT : POLLIN, f) != STEP_DONE)
        return STEP_FAILED;
    char chunk[STREAM_READ_MIN];
    ssize_t got = stream_read(&link->stream, chunk, sizeof chunk, f);
    if (got < 0)
        return STEP_DROPPED;
    buffer_append(&link->in, (bytes){chunk, (size_t)got});
    return STEP_DONE;
}

static step dial(nng_link *link, fault *f) {
    stream_close(&link->stream);
    link->in.len = 0;
    if (!stream_dial(&link->stream, &link->address, link->ca_path, link->timeout_ms, f))
        return f->code == FAULT_UNAVAILABLE ? STEP_DROPPED : STEP_FAILED;
    step result = write_all(link, WIRE_REQ_GREETING, f);
    while (result == STEP_DONE && link->in.len < WIRE_REP_GREETING.len)
        result = read_more(link, f);
    if (result != STEP_DONE || bytes_equal(buffer_bytes(&link->in), WIRE_REP_GREETING))
        return result;
    fault_set(f, FAULT_UNAVAILABLE, "that is not its NNG port");
    return STEP_FAILED;
}

static step redial(nng_link *link, fault *f) {
    int64_t deadline_ms = stream_now_ms() + link->timeout_ms;
    step result = dial(link, f);
    if (result == STEP_DROPPED)
        log_warn("the host at %s hung up; waiting %d s for it to come back", link->url,
                 link->timeout_ms / 1000);
    while (result == STEP_DROPPED && stream_now_ms() < deadline_ms) {
        clock_sleep_ns(REDIAL_MS * NS_PER_MS);
        result = dial(link, f);
    }
    if (result == STEP_DONE)
        return STEP_DONE;
    fault cause = *f;
    fault_set(f, cause.code, "the host at %s hung up, and has not come back (%s)", link->url,
              cause.text);
    return STEP_FAILED;
}

static step attempt(nng_link *link, bool dials, fault *f) {
    if (dials && redial(link, f) != STEP_DONE)
        return STEP_FAILED;
    link->attempts++;
    link->in.len = 0;
    return write_all(link, buffer_bytes(&link->request), f);
}

void nng_link_request(nng_link *link, bytes start, bytes rest) {
    link->id = htobe32(++link->requests | REQUEST_ID_BIT);
    link->request.len = link->attempts = 0;
    wire_write_head(&link->request, link->address.ipc,
                    (bytes){(const char *)&link->id, sizeof link->id}, start.len + rest.len);
    buffer_append(&link->request, start);
    buffer_append(&link->request, rest);
    // A host says nothing between requests, unless it is hanging up.
    link->sent = attempt(link, stream_await(&link->stream, POLLIN, 0), &link->trouble);
}

static step read_reply(nng_link *link, bytes *reply, fault *f) {
    for (;;) {
        wire_head head;
        bytes input = buffer_bytes(&link->in);
        wire_status status = wire_read_head(input, link->address.ipc, &head);
        bool ours = status == WIRE_READY && head.text_len <= REPLY_BYTES_MAX &&
                    bytes_equal(head.route, (bytes){(const char *)&link->id, sizeof link->id});
        if (!ours && status != WIRE_PARTIAL) {
            fault_set(f, FAULT_INVALID, "%s is not a Moonbean host", link->url);
            return STEP_FAILED;
        }
        if (ours && input.len - head.size >= head.text_len) {
            *reply = (bytes){input.ptr + head.size, (size_t)head.text_len};
            return STEP_DONE;
        }
        step result = read_more(link, f);
        if (result != STEP_DONE)
            return result;
    }
}

bool nng_link_await(nng_link *link, bytes *reply, bool *repeated, fault *f) {
    *f = link->trouble;
    for (step result = link->sent;; result = attempt(link, true, f)) {
        if (result == STEP_DONE)
            result = read_reply(link, reply, f);
        *repeated = link->attempts > 1;
        if (result != STEP_DROPPED)
            return result == STEP_DONE;
        if (link->attempts == ATTEMPTS_MAX)
            return fault_set(f, FAULT_UNAVAILABLE,
                             "the host at %s hung up on this request %d times", link->url,
                             ATTEMPTS_MAX);
        clock_sleep_ns(REDIAL_MS * NS_PER_MS);
    }
}

nng_link *nng_link_open(const char *url, const char *ca_path, int timeout_ms, fault *f) {
    nng_link *link = NEW(nng_link);
    *link = (nng_link){.url = memory_text(bytes_of(url)),
                       .ca_path = memory_text(bytes_of(ca_path)),
                       .timeout_ms = timeout_ms,
                       .stream.fd = -1};
    fault cause;
    if (port_parse_with_ipc(url, &link->address, &cause) && dial(link, &cause) == STEP_DONE)
        return link;
    fault_set(f, cause.code, "cannot reach the host at %s: %s", url, cause.text);
    nng_link_close(link);
    return NULL;
}

void nng_link_close(nng_link *link) {
    if (!link)
        return;
    stream_close(&link->stream);
    buffer_free(&link->in);
    buffer_free(&link->request);
    free(link->url);
    free(link->ca_path);
    free(link);
}
