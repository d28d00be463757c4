#include "broker/queues/segment.h"

#include "base/memory.h"
#include "message/dead_letter.h"

segment *segment_new(int64_t id) {
    segment *s = memory_alloc(sizeof *s);
    memset(s, 0, offsetof(segment, messages));
    s->id = id;
    s->references = 1;
    return s;
}

segment *segment_decode(stored_segment stored, uint64_t needed) {
    segment *s = segment_new(stored.id);
    stored.messages.ptr = s->blob = memory_text(stored.messages.ptr ? stored.messages : BYTES(""));
    s->size = stored.messages.len;
    for (; s->count < SEGMENT_SLOTS && needed >> s->count; s->count++) {
        unsigned slot = s->count;
        message *m = needed >> slot & 1 ? slot_table_find(&stored, slot) : NULL;
        if (!m && needed >> slot & 1) {
            s->damaged |= BIT(slot);
            m = dead_letter_stand_in(slot_table_remains(&stored, slot));
        }
        s->charged |= m && message_has(m, FIELD_QUOTA);
        s->messages[slot] = m;
    }
    return s;
}

typedef struct {
    uint64_t needed;
    segment *segment;
} reading;

static void decode(const stored_segment *row, void *user) {
    reading *r = user;
    r->segment = segment_decode(*row, r->needed);
}

segment *segment_read(queue_tables *tables, const claim_row *row, fault *f) {
    reading r = {row->present, NULL};
    if (!queue_tables_read_segment(tables, row->segment, decode, &r, f))
        return NULL;
    return r.segment ? r.segment : segment_decode((stored_segment){.id = row->segment}, r.needed);
}

stored_segment segment_encode(const segment *s, buffer *slots, buffer *messages) {
    bool single = !(s->wanted & (s->wanted - 1)); // and perhaps too large to copy lightly
    bytes content = NO_BYTES;
    slots->len = messages->len = 0;
    for (uint64_t left = s->wanted; left; left &= left - 1) {
        unsigned slot = FIRST_SLOT(left);
        content = (bytes){(const char *)s->messages[slot], s->messages[slot]->size};
        slot_table_add(slots, s->id, slot, messages->len, content);
        if (!single)
            buffer_append(messages, content);
    }
    return (stored_segment){s->id, buffer_bytes(slots), single ? content : buffer_bytes(messages)};
}

void segment_release(segment *s) {
    if (--s->references > 0)
        return;
    for (unsigned slot = 0; (!s->blob || s->damaged) && slot < s->count; slot++)
        if (!s->blob || s->damaged >> slot & 1)
            free(s->messages[slot]);
    free(s->blob);
    for (size_t i = 0; i < s->preparations.count; i++)
        prepared_release(s->preparations.items[i]);
    free(s->preparations.items);
    free(s->prepared);
    free(s);
}

void segment_add_prepared(segment *s, unsigned slot, prepared_bodies *p, size_t index) {
    void *body = prepared_of(p, index);
    if (!body)
        return;
    if (!s->prepared)
        s->prepared = memory_zeroed(SEGMENT_SLOTS * sizeof(void *));
    s->prepared[slot] = body;
    if (s->preparations.count && s->preparations.items[s->preparations.count - 1] == p)
        return;
    p->references++;
    ARRAY_PUSH(s->preparations, p);
}
