// What the fuzz targets share. A broken rule is an assertion, which libFuzzer reports as a crash.
#pragma once

#include "message/message.h"

#include <assert.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

// Reads every byte, so that the sanitizer checks the bounds.
static inline void fuzz_touch(bytes text) {
    volatile char sink = 0;
    for (size_t i = 0; i < text.len; i++)
        sink = sink ^ text.ptr[i];
}

// Calls every accessor of a message that is said to be well formed.
static inline void fuzz_read_message(const message *m) {
    assert(message_valid(m, m->size));
    fuzz_touch(message_body(m));
    for (field id = 0; id < FIELD_COUNT; id++) {
        assert((message_field(m, id).ptr != NULL) == message_has(m, id));
        fuzz_touch(message_field(m, id));
    }
    char id[MESSAGE_ID_SIZE], scratch[VALUE_TEXT_SIZE];
    fuzz_touch(message_id_text(m, id));
    bytes name;
    value v;
    for (size_t cursor = 0; message_next_property(m, &cursor, &name, &v);) {
        assert(message_property(m, name).type != VALUE_NULL);
        fuzz_touch(value_text(v, scratch));
    }
}
