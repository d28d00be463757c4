// STOMP clients. They parse no more than they check, to leave the processor to the host.
#include "base/clock.h"
#include "base/memory.h"
#include "channel.h"
#include "modes.h"
#include "order.h"
#include "run.h"
#include "table.h"

#include <signal.h>
#include <stdio.h>
#include <sys/resource.h>

// No body in the benchmark holds a NUL, so the first one ends the frame.
static bytes take_frame(channel *c) {
    bytes unread = channel_unread(c);
    const char *end = memchr(unread.ptr, '\0', unread.len);
    if (!end)
        return NO_BYTES;
    c->taken += (size_t)(end - unread.ptr) + 1;
    const char *start = unread.ptr + strspn(unread.ptr, "\r\n");
    return (bytes){start, (size_t)(end - start)};
}

static bytes await_frame(channel *c) {
    bytes frame;
    while (!(frame = take_frame(c)).ptr)
        channel_fill(c);
    return frame;
}

static void expect(bytes frame, bytes command) {
    CHECK(bytes_start_with(frame, command), "expected %s, not %.*s", command.ptr,
          BYTES_QUOTE(frame));
}

// Ends the frame being written, sends it and waits for the answer.
static void call(channel *c, bytes answer) {
    buffer_append(&c->out, BYTES("\n\n\0"));
    channel_flush(c);
    expect(await_frame(c), answer);
}

static void greet(channel *c) {
    buffer_append(&c->out, BYTES("CONNECT\naccept-version:1.2\nhost:localhost"));
    call(c, BYTES("CONNECTED"));
}

static void request(buffer *out, int64_t first_id, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        order_frame(out, first_id + i, i == count - 1);
}

static bool reply(channel *c) {
    bytes frame = take_frame(c);
    if (frame.ptr)
        expect(frame, BYTES("RECEIPT"));
    return frame.ptr;
}

void stomp_produce(void) {
    channel_pump(&(protocol){greet, request, reply});
}

// A receipt may precede the handler, so the row is then looked for in the database.
void stomp_latency(void) {
    channel c;
    channel_open(&c);
    greet(&c);
    table_watch();
    run_start();
    for (int64_t id = options.first; id < options.first + options.count; id++) {
        order_frame(&c.out, id, true);
        int64_t sent_ns = clock_monotonic_ns();
        channel_flush(&c);
        expect(await_frame(&c), BYTES("RECEIPT"));
        run_sample(UNTIL_CONFIRMED, clock_monotonic_ns() - sent_ns);
        table_await(id);
        run_sample(UNTIL_COMMITTED, clock_monotonic_ns() - sent_ns);
    }
    run_finish();
}

// Times single sends until SIGTERM. The pauses vary, so that it keeps step with nothing.
void stomp_probe(void) {
    sigset_t stop;
    sigemptyset(&stop);
    sigaddset(&stop, SIGTERM);
    pthread_sigmask(SIG_BLOCK, &stop, NULL);
    channel c;
    channel_open(&c);
    greet(&c);
    run_start();
    struct timespec pause = {0};
    for (int64_t id = options.first; id == options.first || sigtimedwait(&stop, NULL, &pause) < 0;
         id++) {
        order_frame(&c.out, id, true);
        int64_t sent_ns = clock_monotonic_ns();
        channel_flush(&c);
        expect(await_frame(&c), BYTES("RECEIPT"));
        run_sample(UNTIL_CONFIRMED, clock_monotonic_ns() - sent_ns);
        pause.tv_nsec = 2 * NS_PER_MS + id * 2654435761 % (6 * NS_PER_MS);
    }
    run_finish();
}

static void acknowledge_up_to(channel *c, bytes frame) {
    const char *ack = strstr(frame.ptr, "\nack:");
    CHECK(ack, "a message has no ack header");
    ack += strlen("\nack:");
    buffer_printf(&c->out, "ACK\nid:%.*s\n\n%c", (int)strcspn(ack, "\n"), ack, '\0');
    channel_flush(c);
}

void stomp_consume(void) {
    channel c;
    channel_open(&c);
    greet(&c);
    run_start();
    buffer_printf(&c.out, "SUBSCRIBE\nid:0\nack:client\ndestination:%s\nprefetch-count:%d\n\n%c",
                  options.destination, (int)options.window, '\0');
    channel_flush(&c);
    for (int64_t next = options.first; next < options.first + options.count;) {
        bytes last = await_frame(&c);
        for (bytes frame = last; frame.ptr; frame = take_frame(&c)) {
            expect(frame, BYTES("MESSAGE"));
            const char *blank = strstr(frame.ptr, "\n\n");
            CHECK(blank, "a message has no body");
            int64_t id = order_id(bytes_after(frame, (size_t)(blank + 2 - frame.ptr)));
            CHECK(id == next++, "order %lld came out of turn", (long long)id);
            last = frame;
        }
        acknowledge_up_to(&c, last);
    }
    buffer_append(&c.out, BYTES("DISCONNECT\nreceipt:0"));
    call(&c, BYTES("RECEIPT"));
    run_finish();
}

// Reports once `count` connections are open, and holds them until it is ended.
void stomp_idle(void) {
    struct rlimit files;
    getrlimit(RLIMIT_NOFILE, &files);
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
    run_start();
    for (int64_t i = 0; i < options.count; i++) {
        channel c;
        channel_open(&c);
        greet(&c);
        buffer_free(&c.in);
        buffer_free(&c.out);
    }
    run_finish();
    run_report();
    clock_sleep_ns(600000 * NS_PER_MS);
}
