// Whatever is stored must decode to messages that are safe to read, and survive being stored again.
#include "fuzz.h"

#include "base/memory.h"
#include "broker/queues/segment.h"

#define CUT_BYTES 512

static void store_again(segment *s) {
    buffer slots = {0}, messages = {0};
    s->wanted = UINT64_MAX;
    segment *again = segment_decode(segment_encode(s, &slots, &messages), s->wanted);
    assert(!again->damaged);
    for (unsigned slot = 0; slot < s->count; slot++) {
        fuzz_read_message(s->messages[slot]);
        assert(memcmp(s->messages[slot], again->messages[slot], s->messages[slot]->size) == 0);
    }
    segment_release(again);
    segment_release(s);
    buffer_free(&slots);
    buffer_free(&messages);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    bytes input = {(const char *)data, size};
    size_t cut = size < CUT_BYTES ? size / 2 : CUT_BYTES / 2;
    store_again(
        segment_decode((stored_segment){1, {input.ptr, cut}, bytes_after(input, cut)}, UINT64_MAX));
    // No fuzzer would guess a checksum, so the second pass vouches for the input.
    buffer slots = {0};
    slot_table_add(&slots, 1, 0, 0, input);
    store_again(segment_decode((stored_segment){1, buffer_bytes(&slots), input}, UINT64_MAX));
    buffer_free(&slots);
    return 0;
}
