// The first byte picks a STOMP version and a size of read. The rest is a stream, which must give
// the same frames in pieces as it does whole; and a message that it sends must survive being sent
// again.
#include "fuzz.h"

#include "frame/frame.h"

static void send_again(const message *m) {
    static draft d;
    buffer text = {0};
    frame_writer w = frame_begin(&text, STOMP_1_2, BYTES("SEND"));
    frame_put_message(w, m, 0);
    frame_end_with(w, message_body(m));

    frame_parser parser = {0};
    bytes input = buffer_bytes(&text);
    frame again;
    fault f;
    frame_status status = frame_parse(&parser, &input, true, &again, &f);
    assert(status == FRAME_READY && input.len == 0 && bytes_equal(again.body, message_body(m)));
    free(frame_to_message(&again, &d, &f));
    frame_parser_free(&parser);
    buffer_free(&text);
}

static void record(buffer *seen, const frame *fr) {
    static draft d;
    buffer_append(seen, fr->command);
    for (size_t i = 0; i < fr->header_count; i++) {
        buffer_put(seen, '\n');
        buffer_append(seen, fr->headers[i].name);
        buffer_put(seen, ':');
        buffer_append(seen, fr->headers[i].value);
    }
    buffer_append(seen, fr->body);
    fault f;
    frame_read_error(fr, &f);
    message *m = frame_to_message(fr, &d, &f);
    if (m) {
        fuzz_read_message(m);
        send_again(m);
    }
    free(m);
}

static buffer read_stream(bytes stream, frame_version version, size_t read_size, bool last) {
    buffer seen = {0};
    frame_parser parser = {.version = version};
    frame_status status = FRAME_PARTIAL;
    for (size_t start = 0, end = 0; status == FRAME_PARTIAL && end < stream.len;) {
        end = stream.len - end < read_size ? stream.len : end + read_size;
        // An exact copy, so that a read past it or a pointer kept into the last one is caught.
        char *copy = memory_alloc(end - start);
        bytes input = {memcpy(copy, stream.ptr + start, end - start), end - start};
        frame fr;
        fault f;
        while ((status = frame_parse(&parser, &input, last, &fr, &f)) == FRAME_READY)
            record(&seen, &fr);
        start = end - input.len;
        free(copy);
    }
    buffer_put(&seen, (char)status);
    frame_parser_free(&parser);
    return seen;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (size == 0)
        return 0;
    bytes stream = {(const char *)data + 1, size - 1};
    buffer whole = read_stream(stream, data[0] % 3, SIZE_MAX, false);
    buffer pieces = read_stream(stream, data[0] % 3, 1 + data[0] / 3, false);
    assert(bytes_equal(buffer_bytes(&whole), buffer_bytes(&pieces)));
    buffer request = read_stream(stream, data[0] % 3, SIZE_MAX, true); // as NNG hands it over
    buffer_free(&request);
    buffer_free(&whole);
    buffer_free(&pieces);
    return 0;
}
