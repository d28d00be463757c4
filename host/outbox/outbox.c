// Rows are taken in id order, a batch to a commit. When a destination is full it gets a waiting
// line: the main pass skips its rows from then on, and the line takes them, in order, as room
// appears. A line that has caught up with the main pass is closed.
#include "outbox/outbox.h"

#include "base/log.h"
#include "base/thread.h"
#include "outbox/outbox_row.h"
#include "outbox/outbox_watch.h"
#include "store/outbox_table.h"
#include "transaction/transaction.h"

#define BATCH_ROWS 2048
#define BATCH_BYTES (1 << 20)
#define IDLE_WAIT_MS 1000
// Room can appear with no write to the database.
#define LINE_WAIT_MS 20
#define FAILURE_PAUSE_MS 250

typedef struct {
    int64_t after;     // the id that the next batch follows
    size_t most_sends; // halved by a refusal, until the row to blame is alone
    message *waiting;  // of a line: the one that last found no room
} cursor;

typedef struct {
    int64_t first, last;
} id_range;

struct outbox {
    broker *broker;
    pthread_t thread;
    atomic_bool stopping;
    outbox_watch *watch;
    // The rest belongs to the thread.
    outbox_table *table;
    transaction transaction;
    draft draft;
    cursor main;
    ARRAY(cursor) lines;
    int64_t refused_id; // a row that the broker will never take, and why
    fault refusal;
    bool failing;
};

typedef struct {
    outbox *outbox;
    const cursor *cursor;
    int64_t last_id;
    size_t rows, sends, bytes;
    bool ended; // no row is left for this cursor
    ARRAY(id_range) taken;
    bool last_was_taken;
    int64_t oversize_id;
    message *blocked; // the row after last_id, which has no room
    fault fault;
} batch;

static const cursor *cursor_for(const outbox *o, const message *m) {
    for (size_t i = 0; i < o->lines.count; i++)
        if (bytes_equal(message_field(o->lines.items[i].waiting, FIELD_DESTINATION),
                        message_field(m, FIELD_DESTINATION)))
            return &o->lines.items[i];
    return &o->main;
}

static message *read_message(outbox *o, const outbox_row *row, bool *whole) {
    if (row->id == o->refused_id)
        return outbox_row_dead_letter(row, &o->draft, &o->refusal, whole);
    fault reason;
    message *m = outbox_row_message(row, &o->draft, &reason);
    return m ? m : outbox_row_dead_letter(row, &o->draft, &reason, whole);
}

static void note_taken(batch *b, int64_t id) {
    if (!b->last_was_taken)
        ARRAY_PUSH(b->taken, (id_range){id, id});
    b->taken.items[b->taken.count - 1].last = id;
    b->sends++;
}

static bool visit_row(const outbox_row *row, void *user) {
    batch *b = user;
    outbox *o = b->outbox;
    int64_t id = row->id;
    bool whole = true;
    message *m = read_message(o, row, &whole);
    b->ended = false;
    if (!m)
        return fault_set(&b->fault, FAULT_SYSTEM, "limits.headers is too low for a dead letter");
    bool ours = cursor_for(o, m) == b->cursor;
    if (ours && !b->sends && !broker_has_room(o->broker, m)) {
        b->blocked = m;
        return false;
    }
    b->bytes += m->size;
    if (ours) {
        note_taken(b, id);
        transaction_send(&o->transaction, m, &b->fault);
    } else {
        free(m);
    }
    b->last_was_taken = ours;
    b->last_id = id;
    b->oversize_id = ours && !whole ? id : 0;
    b->ended = ++b->rows < BATCH_ROWS && b->sends < b->cursor->most_sends &&
               b->bytes < BATCH_BYTES && !b->oversize_id && !b->fault.code;
    return b->ended;
}

// The rows are read under the writer, so that nobody can change one between then and its deletion.
static bool send_batch(outbox *o, batch *b) {
    fault *f = &b->fault;
    int64_t last = b->cursor == &o->main ? INT64_MAX : o->main.after;
    bool ok = transaction_write(&o->transaction, f) &&
              outbox_table_each(o->table, b->cursor->after, last, visit_row, b, f) && !f->code &&
              (!b->oversize_id || outbox_table_set_aside(o->table, b->oversize_id, f));
    for (size_t i = 0; ok && i < b->taken.count; i++)
        ok = outbox_table_delete(o->table, b->taken.items[i].first, b->taken.items[i].last, f);
    free(b->taken.items);
    if (ok)
        return transaction_commit(&o->transaction, f);
    transaction_assess(&o->transaction, HOSTS_STATEMENT, f);
    transaction_rollback(&o->transaction);
    return false;
}

static void advance(outbox *o, cursor *c, const batch *b) {
    if (c->after < o->refused_id && o->refused_id <= b->last_id)
        o->refused_id = 0;
    c->after = b->last_id;
    if (b->sends == c->most_sends && c->most_sends < BATCH_ROWS)
        c->most_sends *= 2;
    if (c == &o->main && b->blocked) {
        ARRAY_PUSH(o->lines, (cursor){b->last_id, 1, b->blocked});
    } else if (b->blocked) {
        free(c->waiting);
        c->waiting = b->blocked;
    } else if (c != &o->main && b->ended) {
        free(c->waiting);
        *c = o->lines.items[--o->lines.count];
    }
    // With no row left behind, nothing depends on ids never being used again.
    if (!o->lines.count)
        o->main.after = 0;
}

// Returns false if the trouble is with the store, and not with the rows.
static bool narrow(outbox *o, cursor *c, const batch *b) {
    fault_code code = b->fault.code;
    if (code != FAULT_FULL && code != FAULT_INVALID && code != FAULT_TOO_LARGE)
        return false;
    c->most_sends = b->sends > 1 ? b->sends / 2 : 1;
    if (b->sends > 1 || code == FAULT_FULL)
        return true;
    bool already_dead = o->refused_id == b->last_id;
    o->refused_id = b->last_id;
    o->refusal = b->fault;
    return !already_dead;
}

static bool move_cursor(outbox *o, cursor *c, fault *f) {
    batch b = {.outbox = o, .cursor = c, .last_id = c->after, .ended = true};
    if (send_batch(o, &b)) {
        advance(o, c, &b);
        return true;
    }
    free(b.blocked);
    *f = b.fault;
    return narrow(o, c, &b);
}

// One batch for each cursor that can move.
static bool take_turns(outbox *o, bool *busy, fault *f) {
    for (size_t i = o->lines.count; i-- > 0;) {
        if (!broker_has_room(o->broker, o->lines.items[i].waiting))
            continue;
        *busy = true;
        if (!move_cursor(o, &o->lines.items[i], f))
            return false;
    }
    bool any;
    if (!outbox_table_has_more(o->table, o->main.after, &any, f))
        return false;
    *busy = *busy || any;
    return !any || move_cursor(o, &o->main, f);
}

static void *run(void *user) {
    outbox *o = user;
    while (!atomic_load(&o->stopping)) {
        fault f;
        bool busy = false, ok = take_turns(o, &busy, &f);
        if (!ok && !o->failing && !atomic_load(&o->stopping))
            log_warn("the outbox's rows must wait: %s", f.text);
        o->failing = !ok;
        if (!ok && f.code == FAULT_DAMAGED)
            broker_stall(o->broker, &f);
        if (!ok)
            outbox_watch_pause(o->watch, FAILURE_PAUSE_MS);
        else if (!busy)
            outbox_watch_wait(o->watch, o->lines.count ? LINE_WAIT_MS : IDLE_WAIT_MS);
    }
    return NULL;
}

static void outbox_free(outbox *o) {
    for (size_t i = 0; i < o->lines.count; i++)
        free(o->lines.items[i].waiting);
    free(o->lines.items);
    outbox_table_close(o->table);
    outbox_watch_close(o->watch);
    transaction_free(&o->transaction);
    draft_free(&o->draft);
    free(o);
}

outbox *outbox_start(broker *b, fault *f) {
    outbox *o = NEW(outbox);
    o->broker = o->transaction.broker = b;
    o->main.most_sends = BATCH_ROWS;
    o->table = outbox_table_open(broker_store(b), f);
    if (!o->table)
        goto fail;
    o->watch = outbox_watch_open(outbox_table_wal_path(o->table), f);
    if (!o->watch)
        goto fail;
    if (thread_start(THREAD_OUTBOX, run, o, &o->thread, f))
        return o;
fail:
    outbox_free(o);
    return NULL;
}

void outbox_stop(outbox *o) {
    atomic_store(&o->stopping, true);
    outbox_watch_cancel(o->watch);
    pthread_join(o->thread, NULL);
    outbox_free(o);
}
