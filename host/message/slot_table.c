#include "message/slot_table.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

typedef struct {
    uint32_t offset, checksum;
} entry;

// Never 0, which marks an empty slot.
static uint32_t checksum(int64_t segment, unsigned slot, bytes content) {
    uint64_t place = ((uint64_t)segment << 8 | slot) * UINT64_C(0x9E3779B97F4A7C15);
    uint32_t sum = (uint32_t)((XXH3_64bits(content.ptr, content.len) ^ place) >> 32);
    return sum ? sum : 1;
}

void slot_table_add(buffer *table, int64_t segment, unsigned slot, size_t offset, bytes content) {
    size_t skipped = slot * sizeof(entry) - table->len;
    char *end = buffer_extend(table, skipped + sizeof(entry));
    memset(end, 0, skipped);
    memcpy(end + skipped, &(entry){(uint32_t)offset, checksum(segment, slot, content)},
           sizeof(entry));
}

static bool read_entry(const stored_segment *s, size_t slot, entry *e) {
    if (slot >= s->slots.len / sizeof *e)
        return false;
    memcpy(e, s->slots.ptr + slot * sizeof *e, sizeof *e);
    return e->checksum && e->offset < s->messages.len;
}

message *slot_table_find(const stored_segment *s, unsigned slot) {
    entry e;
    if (!read_entry(s, slot, &e) || e.offset % 8 != 0)
        return NULL;
    bytes rest = bytes_after(s->messages, e.offset);
    message *m = (message *)rest.ptr;
    return message_valid(m, rest.len) &&
                   checksum(s->id, slot, (bytes){rest.ptr, m->size}) == e.checksum
               ? m
               : NULL;
}

bytes slot_table_remains(const stored_segment *s, unsigned slot) {
    entry e, later;
    if (!read_entry(s, slot, &e))
        return BYTES("");
    bytes rest = bytes_after(s->messages, e.offset);
    for (size_t next = slot + 1; next < s->slots.len / sizeof e; next++)
        if (read_entry(s, next, &later) && later.offset > e.offset)
            return (bytes){rest.ptr, later.offset - e.offset};
    return rest;
}
