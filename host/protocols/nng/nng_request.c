#include "protocols/nng/nng_request.h"

#include "access/access.h"
#include "base/limit.h"
#include "base/position.h"

static bool too_large(fault *f) {
    return fault_set(f, FAULT_TOO_LARGE, "the request is larger than the limit of %zu bytes",
                     limits.batch_bytes);
}

static void note_receipt(nng_request *r, const frame *fr) {
    bytes receipt = frame_get(fr, BYTES("receipt"));
    if (receipt.ptr) {
        r->receipt.len = 0;
        memcpy(buffer_extend(&r->receipt, receipt.len), receipt.ptr, receipt.len);
    }
}

static bool admit(nng_request *r, access_pass *pass, const frame *connect, fault *f) {
    bytes token = connect ? frame_get(connect, BYTES("passcode")) : NO_BYTES;
    r->admitted = !access_restricted() || access_login(pass, token, f);
    if (connect)
        buffer_append(&r->dedup_id, frame_get(connect, BYTES("dedup-id")));
    return r->admitted;
}

static bool add_message(nng_request *r, access_pass *pass, const frame *fr, fault *f) {
    if (!bytes_equal(fr->command, BYTES("SEND")))
        return fault_set(f, FAULT_INVALID, "expected SEND, got %.*s; only STOMP can do more",
                         BYTES_QUOTE(fr->command));
    message *m = frame_to_message(fr, &r->draft, f);
    if (m)
        ARRAY_PUSH(r->messages, m);
    return m && access_allows_message(pass, m, f);
}

static bool read_frames(nng_request *r, bytes text, fault *f) {
    access_pass pass = {0};
    size_t weight = 0;
    for (size_t number = 1;; number++) {
        frame fr;
        frame_status status = frame_parse(&r->parser, &text, true, &fr, f);
        if (status == FRAME_PARTIAL)
            return r->messages.count ||
                   fault_set(f, FAULT_INVALID, "the request has no SEND frame");
        note_receipt(r, &fr);
        bool connects = status == FRAME_READY && number == 1 && frame_connects(fr.command);
        if (status == FRAME_READY && number == 1 && !admit(r, &pass, connects ? &fr : NULL, f))
            return false;
        if (connects)
            continue;
        size_t index = r->messages.count;
        if (status == FRAME_BAD || !add_message(r, &pass, &fr, f)) {
            fault cause = *f;
            return index > 0 && fault_set(f, cause.code, "message %zu: %s", index + 1, cause.text);
        }
        weight += r->messages.items[index]->size;
        if (weight > limits.batch_bytes)
            return too_large(f);
    }
}

static void begin(nng_request *r) {
    r->messages.count = r->dedup_id.len = 0;
    r->admitted = false;
    buffer_free(&r->receipt);
}

bool nng_request_can_screen(bytes start) {
    return start.len > limits.header_bytes || memchr(start.ptr, '\0', start.len);
}

bool nng_request_screen(nng_request *r, bytes start, uint64_t length, fault *f) {
    begin(r);
    start = position_skip_bom(start);
    frame first = {0};
    bool whole = frame_parse(&r->parser, &start, true, &first, f) == FRAME_READY;
    note_receipt(r, &first);
    access_pass pass = {0};
    bool admitted = admit(r, &pass, whole && frame_connects(first.command) ? &first : NULL, f);
    return length > limits.batch_bytes ? too_large(f) : admitted;
}

bool nng_request_read(nng_request *r, bytes text, fault *f) {
    begin(r);
    text = position_skip_bom(text);
    if (text.len > limits.batch_bytes ? too_large(f) : read_frames(r, text, f))
        return true;
    nng_request_discard(r);
    return false;
}

void nng_request_discard(nng_request *r) {
    while (r->messages.count)
        free(r->messages.items[--r->messages.count]);
}
