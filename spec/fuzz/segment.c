// A stored segment that decodes must be safe to read, and must survive being stored again.
#include "fuzz.h"

#include "base/memory.h"
#include "broker/segment.h"

static segment *decode(bytes blob, uint64_t needed) {
    return segment_decode(1, memcpy(memory_alloc(blob.len), blob.ptr, blob.len), blob.len, needed);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    segment *s = decode((bytes){(const char *)data, size}, 0);
    if (!s)
        return 0;
    for (unsigned slot = 0; slot < s->count; slot++) {
        if (s->messages[slot]) {
            fuzz_read_message(s->messages[slot]);
            s->wanted |= UINT64_C(1) << slot;
        }
    }
    buffer scratch = {0};
    segment *again = decode(segment_encode(s, &scratch), s->wanted);
    assert(again);
    for (unsigned slot = 0; slot < s->count; slot++)
        assert(!s->messages[slot] ||
               memcmp(s->messages[slot], again->messages[slot], s->messages[slot]->size) == 0);
    segment_release(again);
    segment_release(s);
    buffer_free(&scratch);
    return 0;
}
