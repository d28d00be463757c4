// Sends batches of orders over one REQ socket, with a context for each request in flight.
#include "base/memory.h"
#include "modes.h"
#include "order.h"
#include "run.h"

#include <nng/nng.h>
#include <nng/protocol/reqrep0/req.h>
#include <stdio.h>
#include <sys/param.h>

typedef struct {
    nng_ctx context;
    nng_aio *aio;
} slot;

static void must(int error) {
    CHECK(!error, "nng: %s", nng_strerror(error));
}

static void send_batch(slot *s, int64_t batch) {
    static buffer frames;
    frames.len = 0;
    for (int64_t i = batch * options.batch; i < MIN((batch + 1) * options.batch, options.count);
         i++)
        order_frame(&frames, options.first + i, false);
    nng_msg *request;
    must(nng_msg_alloc(&request, 0));
    must(nng_msg_append(request, frames.ptr, frames.len));
    nng_aio_set_msg(s->aio, request);
    nng_ctx_send(s->context, s->aio);
    nng_aio_wait(s->aio);
    must(nng_aio_result(s->aio));
    nng_ctx_recv(s->context, s->aio);
}

static void await_receipt(slot *s) {
    nng_aio_wait(s->aio);
    must(nng_aio_result(s->aio));
    nng_msg *reply = nng_aio_get_msg(s->aio);
    bytes frame = {nng_msg_body(reply), nng_msg_len(reply)};
    CHECK(bytes_start_with(frame, BYTES("RECEIPT")), "refused: %.*s", BYTES_QUOTE(frame));
    nng_msg_free(reply);
}

void nng_produce(void) {
    char url[64];
    snprintf(url, sizeof url, "tcp://127.0.0.1:%d", (int)options.port);
    nng_socket socket;
    must(nng_req0_open(&socket));
    must(nng_socket_set_ms(socket, NNG_OPT_REQ_RESENDTIME, NNG_DURATION_INFINITE));
    must(nng_dial(socket, url, NULL, 0));
    int64_t batches = howmany(options.count, options.batch);
    int64_t width = options.window / options.batch;
    slot *slots = memory_zeroed((size_t)width * sizeof *slots);
    for (int64_t i = 0; i < width; i++) {
        must(nng_ctx_open(&slots[i].context, socket));
        must(nng_aio_alloc(&slots[i].aio, NULL, NULL));
    }
    run_start();
    for (int64_t batch = 0; batch < batches + width; batch++) {
        if (batch >= width)
            await_receipt(&slots[batch % width]);
        if (batch < batches)
            send_batch(&slots[batch % width], batch);
    }
    run_finish();
    free(slots);
}
