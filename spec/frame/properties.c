// Seeded properties of the frame codec. Usage: frame-properties round-trip|damage|trickle SEED
#include "base/limit.h"
#include "frame/frame.h"

#include <assert.h>
#include <stdio.h>

#define ROUNDS 3000

static unsigned seed;

static size_t below(size_t bound) {
    assert(bound > 0);
    return (size_t)rand_r(&seed) % bound;
}

static char awkward_byte(void) {
    static const char alphabet[] = "ac nr:\\\r\n\xC3\xFF";
    return alphabet[below(sizeof alphabet)]; // its NUL too
}

static bytes random_text(char *out, size_t least, size_t most, const char *banned) {
    size_t length = least + below(most - least + 1);
    for (size_t i = 0; i < length; i++)
        do
            out[i] = awkward_byte();
        while (banned && strchr(banned, out[i]));
    return (bytes){out, length};
}

static void describe(buffer *description, bytes part) {
    buffer_printf(description, "%zu:", part.len);
    buffer_append(description, part);
}

static void write_random_frame(buffer *wire, frame_version version, buffer *description) {
    static const char *const uncarried[] = {
        [STOMP_1_2] = "", [STOMP_1_1] = "\r", [STOMP_1_0] = "\r\n: "};
    char name[8], text[24], content[300];
    for (size_t beats = below(3); beats; beats--)
        buffer_append(wire, below(2) ? BYTES("\n") : BYTES("\r\n"));
    frame_writer w = frame_begin(wire, version, BYTES("SEND"));
    describe(description, BYTES("SEND"));
    for (size_t count = below(5); count; count--) {
        frame_header header = {random_text(name, 1, sizeof name, uncarried[version]),
                               random_text(text, 0, sizeof text, uncarried[version])};
        frame_put(w, header.name, header.value);
        describe(description, header.name);
        describe(description, header.value);
    }
    bool sized = below(2);
    bytes body = random_text(content, 0, sizeof content, sized ? NULL : "");
    describe(description, body);
    if (sized) {
        frame_end_with(w, body);
    } else {
        buffer_put(wire, '\n');
        buffer_append(wire, body);
        buffer_put(wire, '\0');
    }
}

static void describe_frame(buffer *description, const frame *fr) {
    describe(description, fr->command);
    for (size_t i = 0; i < fr->header_count; i++) {
        if (!bytes_equal(fr->headers[i].name, BYTES("content-length"))) {
            describe(description, fr->headers[i].name);
            describe(description, fr->headers[i].value);
        }
    }
    describe(description, fr->body);
}

// Feeds the parser pieces of at most `step` bytes, each time in a new block of the exact size.
static buffer read_in_pieces(bytes wire, frame_version version, size_t step) {
    frame_parser parser = {.version = version};
    buffer description = {0};
    frame_status status = FRAME_PARTIAL;
    for (size_t start = 0, end = 0; end < wire.len && status != FRAME_BAD;) {
        end += step == SIZE_MAX ? wire.len : 1 + below(step);
        end = end < wire.len ? end : wire.len;
        char *block = memcpy(memory_alloc(end - start), wire.ptr + start, end - start);
        bytes input = {block, end - start};
        frame fr;
        fault f;
        while ((status = frame_parse(&parser, &input, false, &fr, &f)) == FRAME_READY)
            describe_frame(&description, &fr);
        start = end - input.len;
        free(block);
    }
    if (status == FRAME_BAD)
        describe(&description, BYTES("refused"));
    frame_parser_free(&parser);
    return description;
}

static void check_splits(bool damaged) {
    frame_version version = (frame_version)below(3);
    buffer wire = {0}, expected = {0};
    for (size_t count = 1 + below(4); count; count--)
        write_random_frame(&wire, version, &expected);
    if (damaged) {
        limits.header_bytes = 40 + below(200);
        limits.body_bytes = 100 + below(400);
        for (size_t count = below(4); count; count--)
            wire.ptr[below(wire.len)] = awkward_byte();
        buffer_free(&expected);
        expected = read_in_pieces(buffer_bytes(&wire), version, SIZE_MAX);
    }
    static const size_t steps[] = {1, 7, 200, SIZE_MAX};
    for (size_t i = 0; i < COUNT_OF(steps); i++) {
        buffer got = read_in_pieces(buffer_bytes(&wire), version, steps[i]);
        assert(bytes_equal(buffer_bytes(&got), buffer_bytes(&expected)));
        buffer_free(&got);
    }
    buffer_free(&wire);
    buffer_free(&expected);
}

// A parser that scanned its input again at each byte would take hours over this.
static void check_trickle(void) {
    buffer wire = {0};
    buffer_append(&wire, BYTES("SEND\n"));
    while (wire.len < limits.header_bytes - 8)
        buffer_append(&wire, BYTES("a:b\n"));
    buffer_put(&wire, '\n');
    size_t body_len = limits.body_bytes / 4;
    memset(buffer_extend(&wire, body_len), 'x', body_len);
    buffer_put(&wire, '\0');
    frame_parser parser = {0};
    frame fr = {0};
    fault f;
    for (size_t end = 1; end <= wire.len; end++) {
        frame_status status = frame_parse(&parser, &(bytes){wire.ptr, end}, false, &fr, &f);
        assert(status == (end < wire.len ? FRAME_PARTIAL : FRAME_READY));
    }
    assert(fr.body.len == body_len);
    frame_parser_free(&parser);
    buffer_free(&wire);
}

int main(int argc, char **argv) {
    assert(argc == 3);
    seed = (unsigned)strtoul(argv[2], NULL, 10);
    if (strcmp(argv[1], "trickle") == 0)
        check_trickle();
    else
        for (int round = 0; round < ROUNDS; round++)
            check_splits(strcmp(argv[1], "damage") == 0);
    puts("ok");
    return 0;
}
