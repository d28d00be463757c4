#include "broker/queues/prepared.h"

#include "base/memory.h"

#define LONGEST_BODY_BYTES ((size_t)64 << 10)
#define MOST_BYTES ((size_t)512 << 10)
#define CREDIT_PER_DECODE 2
#define MOST_CREDIT 4096

prepared_bodies *prepared_make(body_preparer *prepare, message *const *messages, size_t count) {
    size_t taken = 0, message_bytes = 0;
    for (; taken < count && message_bytes < MOST_BYTES; taken++)
        message_bytes += messages[taken] ? messages[taken]->size : 0;
    prepared_bodies *p = memory_alloc(sizeof *p + taken * sizeof *p->ends);
    *p = (prepared_bodies){.references = 1, .count = taken};
    buffer_grow(&p->results, message_bytes < MOST_BYTES ? message_bytes : MOST_BYTES);
    buffer scratch = {0};
    for (size_t i = 0; i < taken; i++) {
        if (messages[i] && messages[i]->body_len <= LONGEST_BODY_BYTES)
            prepare(message_body(messages[i]), &scratch, &p->results);
        p->ends[i] = (uint32_t)p->results.len;
    }
    buffer_free(&scratch);
    return p;
}

void prepared_release(prepared_bodies *p) {
    if (!p || --p->references > 0)
        return;
    buffer_free(&p->results);
    free(p);
}

void prepared_note_decoded(prepare_gauge *g) {
    g->waiting -= g->waiting > 0;
    g->credit += g->credit < MOST_CREDIT ? CREDIT_PER_DECODE : 0;
}

bool prepared_spend(prepare_gauge *g, size_t count) {
    if (g->credit == 0 || g->waiting < count / 2)
        return false;
    g->credit -= count < g->credit ? count : g->credit;
    return true;
}
