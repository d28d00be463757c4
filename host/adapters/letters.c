#include "adapters/letters.h"

#include "base/clock.h"
#include "base/log.h"
#include "postgres/inbox.h"
#include "postgres/queue_row.h"
#include "postgres/record.h"
#include "postgres/visit.h"

#define NOTE_QUEUE_SQL "INSERT INTO moonbean.letter_queues VALUES ($1::text) ON CONFLICT DO NOTHING"

#define MOST_AT_ONCE 256
#define RETRY_NS (500 * NS_PER_MS)

typedef struct {
    message *letter;
    bytes identity;
    void *token;
} entry;

struct letters {
    adapter_link *link;
    pg_server *server;
    int64_t listener;
    letter_callback *done;
    void *user;
    ARRAY(entry) waiting;
    int64_t retry_ns; // 0 unless the last try failed
};

letters *letters_open(adapter_link *l, const char *connection, letter_callback *done, void *user) {
    letters *k = NEW(letters);
    *k = (letters){l, pg_server_named(connection), pg_inbox_listener(bytes_of(l->options.listener)),
                   done, .user = user};
    return k;
}

void letters_close(letters *k) {
    free(k->waiting.items);
    free(k);
}

void letters_add(letters *k, message *letter, bytes identity, void *token) {
    if (!identity.ptr)
        identity = (bytes){(const char *)&letter->id, sizeof letter->id};
    ARRAY_PUSH(k->waiting, (entry){letter, identity, token});
}

// A link's messages all come from a queue on this server, or none does.
static bool commit_letters(letters *k, const entry *entries, size_t count, pg_error *e) {
    pg_connection *c = pg_visit_begin(k->server, &k->link->stopping, e);
    if (!c)
        return false;
    pg_queue_row rows[MOST_AT_ONCE];
    inbox_key keys[MOST_AT_ONCE];
    pg_batch batch = {0};
    bool from_here = false;
    for (size_t i = 0; i < count; i++) {
        const message *letter = entries[i].letter;
        from_here = pg_queue_row_of(k->server, entries[i].identity, &rows[i]);
        keys[i] = pg_inbox_key_of(k->listener, entries[i].identity);
        bytes queue = message_field(letter, FIELD_DESTINATION);
        if (!i || !bytes_equal(queue, message_field(entries[i - 1].letter, FIELD_DESTINATION)))
            pg_send(c, NOTE_QUEUE_SQL, PG_VALUES(PG_BYTES(queue)));
        pg_batch_add(&batch, queue, letter, NO_BYTES);
    }
    if (from_here)
        pg_queue_finish(c, rows, count);
    else
        pg_inbox_record(c, k->listener, keys, count);
    pg_batch_send(&batch, c);
    bool settled = pg_commit(c, e);
    if (!settled && count == 1 && pg_inbox_repeated(e))
        settled = from_here || pg_inbox_look(c, k->listener, keys, 1, &(bool){0}, e);
    pg_release(c);
    return settled;
}

// Returns how many of the first it has dealt with. Among repeats, it goes one at a time.
static size_t store_some(letters *k, const entry *entries, size_t count, pg_error *e) {
    if (commit_letters(k, entries, count, e))
        return count;
    size_t stored = 0;
    if (count > 1 && pg_inbox_repeated(e))
        while (stored < count && commit_letters(k, entries + stored, 1, e))
            stored++;
    return stored;
}

void letters_flush(letters *k, bool last) {
    size_t total = k->waiting.count, stored = 0;
    if (!total || (!last && clock_monotonic_ns() < k->retry_ns))
        return;
    pg_error e;
    for (size_t goal = 0; stored == goal && goal < total;) {
        goal = total - goal < MOST_AT_ONCE ? total : goal + MOST_AT_ONCE;
        stored += store_some(k, k->waiting.items + stored, goal - stored, &e);
    }
    if (stored < total && !k->retry_ns)
        log_warn("the dead letters of %s cannot be stored yet, so their messages stay with %s: %s",
                 k->link->options.listener, k->link->options.connection, e.text);
    k->retry_ns = stored < total ? clock_monotonic_ns() + RETRY_NS : 0;
    size_t ended = last ? total : stored;
    for (size_t i = 0; i < ended; i++) {
        free(k->waiting.items[i].letter);
        k->done(k->user, k->waiting.items[i].token, i < stored);
    }
    k->waiting.count -= ended;
    memmove(k->waiting.items, k->waiting.items + ended, k->waiting.count * sizeof(entry));
}
