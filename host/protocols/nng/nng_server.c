// The NNG port, which answers as a REP socket would. libnng itself cannot serve it: that reads a
// whole request, of any sender, before its token can be seen.
#include "base/limit.h"
#include "base/log.h"
#include "net/server.h"
#include "protocols/nng/nng_request.h"
#include "protocols/nng/nng_wire.h"

// Past either of these, a requester is not read until its commits or its output catch up.
#define EXCHANGES_MAX 1024
#define REPLY_BYTES_MAX ((size_t)256 << 10)

typedef struct {
    peer peer;
    broker *broker;
    bool ipc, tls, greeted;
    bool ending;       // it closes after its last reply
    size_t exchanges;  // that await a commit
    uint64_t unwanted; // how much of a refused request is still to come
} requester;

// A request whose messages await their commit.
typedef struct {
    confirm confirm;
    loop_task task;
    requester *requester;
    // The confirm sets one of these before it posts the task.
    const commit_proof *proof;
    fault *failure;
    buffer receipt;
    size_t route_len;
    char route[WIRE_ROUTE_BYTES];
} exchange;

// Only the loop's thread uses these, within one call.
static nng_request request;
static buffer reply;

static requester *requester_of(peer *p) {
    return CONTAINER_OF(p, requester, peer);
}

static void regulate(requester *r) {
    peer *p = &r->peer;
    p->paused = r->exchanges >= EXCHANGES_MAX || p->out.len > REPLY_BYTES_MAX ||
                (r->exchanges && broker_congested(r->broker));
    if (r->ending && !r->exchanges)
        peer_finish(p);
}

static void end(requester *r) {
    r->ending = true;
    peer_ignore(&r->peer);
    regulate(r);
}

static void send_reply(requester *r, bytes route) {
    buffer *out = &r->peer.out;
    wire_write_head(out, r->ipc, route, reply.len);
    buffer_append(out, buffer_bytes(&reply));
    reply.len = 0;
}

static void send_error(requester *r, bytes route, const buffer *receipt, const fault *f) {
    if (f->code == FAULT_DENIED)
        log_warn("refused an NNG request: %s", f->text);
    frame_write_error(&reply, STOMP_1_2, (bytes){receipt->ptr, receipt->len}, f);
    send_reply(r, route);
}

static void answer(loop_task *task) {
    exchange *e = CONTAINER_OF(task, exchange, task);
    requester *r = e->requester;
    bytes route = {e->route, e->route_len};
    if (e->proof) {
        frame_write_receipt(&reply, STOMP_1_2, (bytes){e->receipt.ptr, e->receipt.len});
        send_reply(r, route);
    } else {
        send_error(r, route, &e->receipt, e->failure);
    }
    buffer_free(&e->receipt);
    free(e->failure);
    free(e);
    r->exchanges--;
    regulate(r);
    peer_update(&r->peer);
}

static void committed(confirm *self, const commit_proof *proof) {
    exchange *e = CONTAINER_OF(self, exchange, confirm);
    e->proof = proof;
    loop_post(&e->task);
}

static void refused(confirm *self, const fault *why) {
    exchange *e = CONTAINER_OF(self, exchange, confirm);
    e->failure = memcpy(NEW(fault), why, sizeof *why);
    loop_post(&e->task);
}

static bool submit(requester *r, bytes route, fault *f) {
    exchange *e = NEW(exchange);
    *e = (exchange){.confirm = {.committed = committed, .refused = refused},
                    .task.run = answer,
                    .requester = r,
                    .receipt = request.receipt,
                    .route_len = route.len};
    memcpy(e->route, route.ptr, route.len);
    submission work = {.messages = request.messages.items,
                       .message_count = request.messages.count,
                       .dedup_id =
                           request.dedup_id.len ? buffer_bytes(&request.dedup_id) : NO_BYTES,
                       .confirm = &e->confirm};
    if (!broker_submit(r->broker, &work, f)) {
        nng_request_discard(&request);
        free(e);
        return false;
    }
    request.receipt = (buffer){0};
    r->exchanges++;
    return true;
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
        send_error(r, head->route, &request.receipt, &f);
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
        end(r);
    regulate(r);
}

static void on_written(peer *p) {
    regulate(requester_of(p));
}

// The protocol has no words for a problem outside a request.
static void on_ended(peer *p, const fault *problem) {
    (void)problem;
    end(requester_of(p));
}

static void on_closed(peer *p) {
    requester *r = requester_of(p);
    server_forget(&r->peer);
    free(r);
}

static peer *accept_requester(broker *b, const port *from) {
    requester *r = NEW(requester);
    *r = (requester){.broker = b, .ipc = port_uses_ipc(from), .tls = port_uses_tls(from)};
    if (!r->tls)
        buffer_append(&r->peer.out, WIRE_REP_GREETING);
    return &r->peer;
}

// Later requests go unanswered, as REQ sends them again to the next host.
static void stop_requester(peer *p) {
    end(requester_of(p));
}

const server_protocol nng_protocol = {
    .ipc = true,
    .handlers = {on_input, on_written, on_ended, on_closed},
    .accept = accept_requester,
    .stop = stop_requester,
    .end = stop_requester,
};
