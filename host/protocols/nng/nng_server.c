#include "protocols/nng/nng_server.h"

#include "base/limit.h"
#include "base/log.h"
#include "protocols/nng/nng_request.h"
#include "protocols/nng/nng_wire.h"
#include "session/receipts.h"

#include <assert.h>

// At this many, a requester is not read until its commits catch up.
#define UNCOMMITTED_REQUESTS_MAX 1024

typedef struct {
    peer peer;
    receipts *receipts;
    bool ipc, tls, greeted;
    uint64_t unwanted; // how much of a refused request is still to come
} requester;

// A request's note is this, its route, and the receipt that it asked for.
typedef struct {
    uint8_t route_len;
    bool has_receipt;
} note_head;
static_assert(WIRE_ROUTE_BYTES <= UINT8_MAX, "a route's length must fit in a note");

// Only the loop's thread uses these, within one call.
static nng_request request;
static buffer request_note, reply;

static requester *requester_of(peer *p) {
    return CONTAINER_OF(p, requester, peer);
}

static bytes write_note(bytes route) {
    note_head head = {(uint8_t)route.len, request.receipt.ptr != NULL};
    request_note.len = 0;
    buffer_append(&request_note, (bytes){(const char *)&head, sizeof head});
    buffer_append(&request_note, route);
    buffer_append(&request_note, buffer_bytes(&request.receipt));
    return buffer_bytes(&request_note);
}

// Returns the receipt, which may be absent.
static bytes read_note(bytes note, bytes *route) {
    const note_head *head = (const note_head *)note.ptr;
    *route = (bytes){note.ptr + sizeof *head, head->route_len};
    return head->has_receipt ? bytes_after(note, sizeof *head + route->len) : NO_BYTES;
}

static void send_reply(requester *r, bytes route) {
    buffer *out = &r->peer.out;
    wire_write_head(out, r->ipc, route, reply.len);
    buffer_append(out, buffer_bytes(&reply));
    reply.len = 0;
}

static void send_receipt(void *user, bytes note, const commit_proof *proof) {
    assert(proof);
    bytes route, receipt = read_note(note, &route);
    frame_write_receipt(&reply, STOMP_1_2, receipt);
    send_reply(user, route);
}

static void send_error(void *user, bytes note, const fault *why) {
    if (why->code == FAULT_DENIED)
        log_warn("refused an NNG request: %s", why->text);
    bytes route, receipt = read_note(note, &route);
    frame_write_error(&reply, STOMP_1_2, receipt, why);
    send_reply(user, route);
}

static bool submit(requester *r, bytes route, fault *f) {
    submission work = {.messages = request.messages.items,
                       .message_count = request.messages.count,
                       .dedup_id =
                           request.dedup_id.len ? buffer_bytes(&request.dedup_id) : NO_BYTES};
    bool accepted = receipts_submit(r->receipts, &work, write_note(route), f);
    if (!accepted)
        nng_request_discard(&request);
    return accepted;
}

// Takes a request whose head has come, and returns false if it needs more of the text.
static bool take_request(requester *r, const wire_head *head, bytes text) {
    peer *p = &r->peer;
    fault f;
    bool whole = text.len == head->text_len;
    bool screens = stranger_is(&p->stranger) && nng_request_can_screen(text);
    if (!whole && !screens && head->text_len <= limits.batch_bytes)
        return false;
    bool acceptable = whole ? nng_request_read(&request, text, &f)
                            : nng_request_screen(&request, text, head->text_len, &f);
    if (request.admitted)
        peer_trust(p);
    if (acceptable && !whole)
        return false;
    if (!acceptable || !submit(r, head->route, &f))
        receipts_refuse(r->receipts, write_note(head->route), &f);
    return true;
}

static void skip_unwanted(requester *r, bytes *input) {
    size_t skipped = r->unwanted < input->len ? (size_t)r->unwanted : input->len;
    *input = bytes_after(*input, skipped);
    r->unwanted -= skipped;
}

static wire_status read_greeting(requester *r, bytes *input) {
    wire_status status = wire_read_greeting(input, WIRE_REQ_GREETING);
    r->greeted = status == WIRE_READY;
    if (r->greeted && r->tls) // nothing could be written before the handshake
        buffer_append(&r->peer.out, WIRE_REP_GREETING);
    return status;
}

static void on_input(peer *p, bytes *input) {
    requester *r = requester_of(p);
    wire_status status = r->greeted ? WIRE_READY : read_greeting(r, input);
    while (status == WIRE_READY) {
        skip_unwanted(r, input);
        wire_head head;
        status = wire_read_head(*input, r->ipc, &head);
        if (status != WIRE_READY)
            break;
        bytes text = bytes_after(*input, head.size);
        text.len = text.len < head.text_len ? text.len : (size_t)head.text_len;
        if (!take_request(r, &head, text))
            break;
        *input = bytes_after(*input, head.size);
        r->unwanted = head.text_len;
    }
    p->silence_ms = r->unwanted ? p->stall_ms : 0;
    if (status == WIRE_BAD)
        receipts_end(r->receipts);
    receipts_regulate(r->receipts);
}

static void on_written(peer *p) {
    receipts_regulate(requester_of(p)->receipts);
}

// The protocol has no words for a problem outside a request.
static void on_ended(peer *p, const fault *problem) {
    (void)problem;
    receipts_end(requester_of(p)->receipts);
}

static void on_closed(peer *p) {
    requester *r = requester_of(p);
    receipts_close(r->receipts);
    server_forget(&r->peer);
    free(r);
}

// One connection may carry many producers' requests, so none waits for another's answer.
static peer *accept_requester(void *context, const port *from) {
    static const receipts_terms terms = {.max_count = UNCOMMITTED_REQUESTS_MAX,
                                         .max_bytes = SIZE_MAX,
                                         .committed = send_receipt,
                                         .refused = send_error};
    requester *r = NEW(requester);
    *r = (requester){.ipc = port_uses_ipc(from), .tls = port_uses_tls(from)};
    r->receipts = receipts_open(context, &r->peer, &terms, r);
    if (!r->tls)
        buffer_append(&r->peer.out, WIRE_REP_GREETING);
    return &r->peer;
}

// Later requests go unanswered, as REQ sends them again to the next host.
static void stop_requester(peer *p) {
    receipts_end(requester_of(p)->receipts);
}

const server_protocol nng_server_protocol = {
    .ipc = true,
    .handlers = {on_input, on_written, on_ended, on_closed},
    .accept = accept_requester,
    .stop = stop_requester,
    .end = stop_requester,
};
