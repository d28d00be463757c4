#include "broker/prescan.h"

#include "base/limit.h"
#include "base/memory.h"

#define LONGEST_BODY_BYTES ((size_t)64 << 10)
#define MOST_BYTES ((size_t)512 << 10)
#define CREDIT_PER_DECODE 2
#define MOST_CREDIT 4096

static void scan_body(bytes body, buffer *room, buffer *out) {
    room->len = 0;
    void *start = buffer_extend(room, json_scan_room(body.len, limits.nesting));
    json_scan scan = json_scan_in(start, body.len, limits.nesting);
    if (json_scan_text(&scan, body))
        json_scan_pack(&scan, body.len, out);
}

prescan *prescan_make(message *const *messages, size_t count) {
    size_t taken = 0, message_bytes = 0;
    for (; taken < count && message_bytes < MOST_BYTES; taken++)
        message_bytes += messages[taken] ? messages[taken]->size : 0;
    prescan *p = memory_alloc(sizeof *p + taken * sizeof *p->ends);
    *p = (prescan){.references = 1, .count = taken};
    buffer_grow(&p->packed, message_bytes < MOST_BYTES ? message_bytes : MOST_BYTES);
    buffer room = {0};
    for (size_t i = 0; i < taken; i++) {
        if (messages[i] && messages[i]->body_len <= LONGEST_BODY_BYTES)
            scan_body(message_body(messages[i]), &room, &p->packed);
        p->ends[i] = (uint32_t)p->packed.len;
    }
    buffer_free(&room);
    return p;
}

void prescan_release(prescan *p) {
    if (!p || --p->references > 0)
        return;
    buffer_free(&p->packed);
    free(p);
}

void prescan_note_decoded(prescan_gauge *g) {
    g->waiting -= g->waiting > 0;
    g->credit += g->credit < MOST_CREDIT ? CREDIT_PER_DECODE : 0;
}

bool prescan_spend(prescan_gauge *g, size_t count) {
    if (g->credit == 0 || g->waiting < count / 2)
        return false;
    g->credit -= count < g->credit ? count : g->credit;
    return true;
}
