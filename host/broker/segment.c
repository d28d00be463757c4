#include "broker/segment.h"

#include "base/memory.h"

#define EMPTY_SLOT BYTES("\0\0\0\0\0\0\0\0")

segment *segment_new(int64_t id) {
    segment *s = memory_alloc(sizeof *s);
    memset(s, 0, offsetof(segment, messages));
    s->id = id;
    s->references = 1;
    return s;
}

segment *segment_decode(int64_t id, char *blob, size_t size, uint64_t needed) {
    segment *s = segment_new(id);
    s->blob = blob;
    while (s->size < size && s->count < SEGMENT_SLOTS) {
        char *slot = blob + s->size;
        if (bytes_start_with((bytes){slot, size - s->size}, EMPTY_SLOT)) {
            s->messages[s->count++] = NULL;
            s->size += EMPTY_SLOT.len;
        } else if (message_valid(slot, size - s->size)) {
            needed &= ~(UINT64_C(1) << s->count);
            s->messages[s->count] = (message *)slot;
            s->size += s->messages[s->count++]->size;
        } else {
            break;
        }
    }
    if (s->size == size && needed == 0)
        return s;
    segment_release(s);
    return NULL;
}

bool segment_read(ledger *l, const ledger_run *row, segment **out, fault *f) {
    char *blob;
    size_t size;
    if (!ledger_read_segment(l, row->segment, &blob, &size, f))
        return false;
    *out = segment_decode(row->segment, blob, size, row->present);
    return true;
}

bytes segment_encode(const segment *s, buffer *scratch) {
    if (s->wanted == 1)
        return (bytes){(const char *)s->messages[0], s->messages[0]->size};
    scratch->len = 0;
    for (unsigned slot = 0; slot < s->count && s->wanted >> slot; slot++) {
        const message *m = s->messages[slot];
        buffer_append(scratch,
                      s->wanted >> slot & 1 ? (bytes){(const char *)m, m->size} : EMPTY_SLOT);
    }
    return buffer_bytes(scratch);
}

void segment_release(segment *s) {
    if (--s->references > 0)
        return;
    for (unsigned slot = 0; !s->blob && slot < s->count; slot++)
        free(s->messages[slot]);
    free(s->blob);
    for (size_t i = 0; i < s->prescans.count; i++)
        prescan_release(s->prescans.items[i]);
    free(s->prescans.items);
    free(s->scans);
    free(s);
}

void segment_add_scan(segment *s, unsigned slot, prescan *p, size_t index) {
    json_packed *scan = prescan_of(p, index);
    if (!scan)
        return;
    if (!s->scans)
        s->scans = memory_zeroed(SEGMENT_SLOTS * sizeof(json_packed *));
    s->scans[slot] = scan;
    if (s->prescans.count && s->prescans.items[s->prescans.count - 1] == p)
        return;
    p->references++;
    ARRAY_PUSH(s->prescans, p);
}
