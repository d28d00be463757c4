// The input is an outbox row's destination, a newline and its headers. Any row must become either a
// message or a dead letter.
#include "fuzz.h"

#include "outbox/outbox_row.h"

#include <stdlib.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static draft d;
    bytes input = {(const char *)data, size};
    const char *newline = memchr(data, '\n', size);
    outbox_row row = {.headers = input, .body = BYTES("body")};
    if (newline) {
        row.destination = (bytes){input.ptr, newline - input.ptr};
        row.headers = bytes_after(input, row.destination.len + 1);
    }
    fault f;
    bool whole = true;
    message *m = outbox_row_message(&row, &d, &f);
    if (!m)
        m = outbox_row_dead_letter(&row, &d, &f, &whole);
    assert(m && whole && bytes_equal(message_body(m), row.body));
    fuzz_read_message(m);
    free(m);
    return 0;
}
