// A stored message that passes message_valid must be safe to read and to write as a frame.
#include "fuzz.h"

#include "frame/frame.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    message *m = memory_alloc(size);
    memcpy(m, data, size);
    if (message_valid(m, size)) {
        fuzz_read_message(m);
        buffer out = {0};
        frame_put_message(frame_begin(&out, STOMP_1_2, BYTES("MESSAGE")), m, 0);
        buffer_free(&out);
    }
    free(m);
    return 0;
}
