#include "broker/delivery/hold_log.h"

#include "broker/agenda.h"
#include "store/hold_table.h"

// One with no holds erases.
typedef struct {
    int64_t gate;
    logged_kind kind;
    int64_t until_ms;
    ARRAY(logged_hold) holds;
} change;

typedef ARRAY(change) change_list;

typedef struct hold_log {
    hold_table *table;
    change_list pending;
    change_list planned; // belongs to the writer's holder
} hold_log;

hold_log *hold_log_open(store *s) {
    hold_log *log = NEW(hold_log);
    log->table = hold_table_open(store_db(s));
    return log;
}

static void empty(change_list *changes) {
    while (changes->count)
        free(changes->items[--changes->count].holds.items);
}

void hold_log_close(hold_log *log) {
    if (!log)
        return;
    empty(&log->pending);
    empty(&log->planned);
    free(log->pending.items);
    free(log->planned.items);
    hold_table_close(log->table);
    free(log);
}

typedef struct {
    hold_visitor *visit;
    void *user;
} reading;

static void read_row(const hold_row *row, void *user) {
    const reading *r = user;
    logged_hold hold;
    for (size_t at = 0; at + sizeof hold <= row->content.len; at += sizeof hold) {
        memcpy(&hold, row->content.ptr + at, sizeof hold);
        r->visit(r->user, row->owner, (logged_kind)row->kind, hold);
    }
}

bool hold_log_read(broker *b, hold_visitor *visit, void *user, fault *f) {
    return hold_table_each(b->hold_log->table, read_row, &(reading){visit, user}, f);
}

static change *begin_change(broker *b, int64_t gate, logged_kind kind) {
    change_list *pending = &b->hold_log->pending;
    ARRAY_PUSH(*pending, (change){gate, .kind = kind});
    agenda_note(b);
    return &pending->items[pending->count - 1];
}

static change *last_change(const change_list *changes, int64_t gate, logged_kind kind) {
    for (size_t i = changes->count; i-- > 0;)
        if (changes->items[i].gate == gate && changes->items[i].kind == kind)
            return &changes->items[i];
    return NULL;
}

void hold_log_add(broker *b, int64_t gate, logged_kind kind, logged_hold hold) {
    change *c = last_change(&b->hold_log->pending, gate, kind);
    if (!c || !c->holds.count)
        c = begin_change(b, gate, kind);
    ARRAY_PUSH(c->holds, hold);
    c->until_ms = hold.until_ms > c->until_ms ? hold.until_ms : c->until_ms;
}

void hold_log_erase(broker *b, int64_t gate, logged_kind kind) {
    begin_change(b, gate, kind);
}

void hold_log_plan(broker *b) {
    hold_log *log = b->hold_log;
    for (size_t i = 0; i < log->pending.count; i++)
        ARRAY_PUSH(log->planned, log->pending.items[i]);
    log->pending.count = 0;
}

bool hold_log_write(broker *b, fault *f) {
    hold_log *log = b->hold_log;
    for (size_t i = 0; i < log->planned.count; i++) {
        const change *c = &log->planned.items[i];
        hold_row ended = {c->gate, (char)c->kind,
                          .until_ms = c->holds.count ? clock_steady_ms() : INT64_MAX};
        hold_row added = {c->gate, (char)c->kind, c->until_ms,
                          (bytes){(char *)c->holds.items, c->holds.count * sizeof(logged_hold)}};
        if (!hold_table_erase_before(log->table, &ended, f) ||
            (c->holds.count && !hold_table_add(log->table, &added, f)))
            return false;
    }
    return true;
}

void hold_log_committed(broker *b) {
    empty(&b->hold_log->planned);
}
