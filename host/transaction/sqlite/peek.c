#include "transaction/sqlite/peek.h"

#include "base/clock.h"
#include "transaction/sqlite/execute.h"

static void leave_gate(store *s, const peek *p) {
    if (p->gated)
        read_gate_leave(store_gate(s), &p->read);
}

bool peek_open(store *s, peek *p, bytes text, bool holds_writer, fault *f) {
    p->gated = !holds_writer;
    p->read = p->gated ? read_gate_enter(store_gate(s), text) : (gated_read){0};
    read_kind kind = !p->gated ? READ_HOLDING_WRITER : p->read.slow ? READ_SLOW : READ_QUICK;
    p->reader = peek_pool_borrow(store_peeks(s), kind, f);
    p->read.began_ns = clock_monotonic_ns();
    if (!p->reader)
        leave_gate(s, p);
    return p->reader;
}

void peek_close(store *s, peek *p) {
    if (!p->reader)
        return;
    sql_finish(p->reader);
    peek_pool_return(store_peeks(s), p->reader);
    p->reader = NULL;
    leave_gate(s, p);
}

typedef struct {
    row_cursor cursor;
    store *store;
    peek peek;
    sqlite3_stmt *prepared;
    bool started;
} peek_cursor;

static bool step(row_cursor *self, statement *s) {
    peek_cursor *c = CONTAINER_OF(self, peek_cursor, cursor);
    bool first = !c->started;
    c->started = true;
    return execute_next_row(c->peek.reader, s, c->prepared, first);
}

static bool in_the_way(const row_cursor *self) {
    return store_wal_awaits_readers(CONTAINER_OF(self, peek_cursor, cursor)->store);
}

static void close_cursor(row_cursor *self) {
    peek_cursor *c = CONTAINER_OF(self, peek_cursor, cursor);
    peek_close(c->store, &c->peek);
    free(c);
}

row_cursor *peek_open_cursor(transaction *t, statement *s) {
    peek *p = &t->session->peek;
    sqlite3_stmt *prepared = execute_start(p->reader, s);
    if (!prepared)
        return NULL;
    peek_cursor *c = NEW(peek_cursor);
    *c = (peek_cursor){{step, in_the_way, close_cursor}, store_of(t), *p, .prepared = prepared};
    p->reader = NULL;
    return &c->cursor;
}
