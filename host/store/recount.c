#include "store/recount.h"

#include "base/log.h"
#include "base/memory.h"
#include "message/dead_letter.h"
#include "message/destination.h"
#include "store/query.h"
#include "store/queue_tables.h"

#include <inttypes.h>

#define SLOTS 64
#define UNCLAIMED_REASON                                                                           \
    "its queue's record of it was damaged on disk, so it may have been handled already"

static const char drop_unsound[] =
    "DELETE FROM moonbean_runs WHERE checksum IS NOT " CLAIM_CHECKSUM
    " OR queue NOT IN (SELECT id FROM moonbean_queues);"
    "DELETE FROM moonbean_retries AS t WHERE NOT EXISTS (SELECT 1 FROM moonbean_runs"
    " WHERE queue = t.queue AND key = t.place >> 6 AND present >> (t.place & 63) & 1);"
    "DELETE FROM moonbean_charges WHERE segment NOT IN (SELECT id FROM moonbean_segments)";

#define OF_ITS_CLAIMS(value) "(SELECT coalesce(" value ", 0) FROM moonbean_runs WHERE queue = id)"
#define DEPTH OF_ITS_CLAIMS("sum(moonbean_count_bits(present))")
#define DELAYED OF_ITS_CLAIMS("sum(moonbean_count_bits(present) * (due > 0))")
#define RETRYING "(SELECT count(*) FROM moonbean_retries WHERE queue = id)"

static const char count_again[] =
    "UPDATE moonbean_queues SET damaged = damaged + max(0, depth - " DEPTH "), depth = " DEPTH
    ", delayed = " DELAYED ", retrying = " RETRYING
    " WHERE (depth, delayed, retrying) IS NOT (" DEPTH ", " DELAYED ", " RETRYING ")";

enum { NEXT_UNCLAIMED, ADD_QUEUE, NEXT_POSITION };

static const char *const statements[] = {
    [NEXT_UNCLAIMED] = ("SELECT id FROM moonbean_segments WHERE id > ? AND NOT EXISTS"
                        " (SELECT 1 FROM moonbean_runs WHERE segment = id) ORDER BY id"),
    [ADD_QUEUE] = ("INSERT INTO moonbean_queues SELECT NULL, ?1, NULL, NULL, 0, 0, 0, 0, 0, 0, 0"
                   " WHERE NOT EXISTS (SELECT 1 FROM moonbean_queues WHERE name = ?1)"),
    [NEXT_POSITION] = ("UPDATE moonbean_queues SET position = position + 1 WHERE name = ?"
                       " RETURNING id, position"),
};

typedef struct {
    queue_tables *tables;
    query_set *queries;
    draft draft;
    buffer slots, messages;
    claim_row claim;
    int64_t letters;
} recount;

// It can be sent back to a queue, but not to whichever of a topic's subscriptions had lost it.
static message *make_letter(recount *r, const message *m) {
    bytes home = message_field(m, message_has(m, FIELD_ROUTE) ? FIELD_ROUTE : FIELD_DESTINATION);
    bool retriable = destination_kind_of(home) != DESTINATION_TOPIC;
    return dead_letter_make(&r->draft, retriable ? home : BYTES(""), m,
                            &(dead_letter){DAMAGED_QUEUE, .reason = BYTES(UNCLAIMED_REASON)});
}

// A slot that is damaged too is copied as it is, to be set aside when it is read.
static void make_letters(const stored_segment *row, void *user) {
    recount *r = user;
    stored_segment aligned = *row;
    aligned.messages.ptr = memory_text(row->messages);
    for (unsigned slot = 0; slot < SLOTS; slot++) {
        const message *m = slot_table_find(&aligned, slot);
        message *letter = m ? make_letter(r, m) : NULL;
        bytes content = letter ? (bytes){(const char *)letter, letter->size}
                               : slot_table_remains(&aligned, slot);
        if (!content.len)
            continue;
        slot_table_add(&r->slots, row->id, slot, r->messages.len, letter ? content : BYTES(""));
        buffer_append(&r->messages, content);
        while (r->messages.len % 8)
            buffer_put(&r->messages, 0);
        r->claim.present |= UINT64_C(1) << slot;
        r->claim.oldest_ms = r->claim.oldest_ms || !m ? r->claim.oldest_ms : m->timestamp_ms;
        r->letters++;
        free(letter);
    }
    free((char *)aligned.messages.ptr);
}

static bool note_place(sqlite3_stmt *row, void *user) {
    claim_row *claim = user;
    claim->queue = sqlite3_column_int64(row, 0);
    claim->key = sqlite3_column_int64(row, 1); // in the first lane
    return true;
}

static bool adopt(recount *r, int64_t segment, fault *f) {
    const query_argument name[] = {Q_TEXT(BYTES(DAMAGED_QUEUE))};
    bool replaced;
    r->claim = (claim_row){.segment = segment};
    r->slots.len = r->messages.len = 0;
    return queue_tables_read_segment(r->tables, segment, make_letters, r, f) &&
           query_run(r->queries, ADD_QUEUE, name, f) &&
           query_each(r->queries, NEXT_POSITION, name, note_place, &r->claim, f) &&
           queue_tables_put_claim(r->tables, &r->claim, f) &&
           queue_tables_shrink_segment(
               r->tables,
               (stored_segment){segment, buffer_bytes(&r->slots), buffer_bytes(&r->messages)},
               &replaced, f);
}

static bool claim_all(recount *r, fault *f) {
    for (int64_t after = 0, next = 0;; after = next) {
        if (!query_integer(r->queries, NEXT_UNCLAIMED, Q_ARGS(Q_INT(after)), &next, f))
            return false;
        if (next == after)
            return true;
        if (!adopt(r, next, f))
            return false;
    }
}

bool recount_queues(store *s, bool *changed, fault *f) {
    sqlite3 *db = store_db(s);
    recount r = {.tables = queue_tables_open(db)};
    r.queries = query_open(db, statements, COUNT_OF(statements));
    int64_t changes = sqlite3_total_changes64(db);
    bool mended = queue_tables_add_functions(db, f) && store_begin(s, f) &&
                  query_script(db, drop_unsound, f) && claim_all(&r, f) &&
                  query_script(db, count_again, f) && store_commit(s, f);
    if (!mended)
        store_rollback(s);
    else if (r.letters)
        log_error("%" PRId64 " messages had lost their queue, and are in " DAMAGED_QUEUE,
                  r.letters);
    *changed = sqlite3_total_changes64(db) != changes;
    query_close(r.queries);
    queue_tables_close(r.tables);
    draft_free(&r.draft);
    buffer_free(&r.slots);
    buffer_free(&r.messages);
    return mended;
}
