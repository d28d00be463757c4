// Rows pass from `filling`, through the spool if they have to, to `reading`. In those, a row is a
// byte and then its cells, as in a list.
#include "transaction/row_stream.h"

#include "store/spool.h"
#include "transaction/flow.h"
#include "transaction/transaction.h"

#define BLOCK_BYTES ((size_t)64 << 10)
// A loop that ends early pays for few rows that it never sees, and a short result needs no cursor.
#define FIRST_BLOCK_ROWS 16

struct row_stream {
    statement statement;
    statement *caller; // while it opens
    row_cursor *cursor;
    statement_error error; // which comes after the rows that were read
    ARRAY(char *) names;
    cell *cells;
    buffer filling, reading;
    size_t read_bytes, block_rows;
    spool *spool;
};

static row_stream *stream_of(statement *s) {
    return CONTAINER_OF(s, row_stream, statement);
}

static bool give_parameter(statement *s, int position, const char *name, cell *out) {
    statement *caller = stream_of(s)->caller;
    caller->room = s->room;
    caller->tables = s->tables;
    return caller->parameter(caller, position, name, out);
}

static bool take_columns(statement *s, const char *const *names, int count) {
    row_stream *r = stream_of(s);
    r->cells = memory_alloc(((size_t)count + 1) * sizeof *r->cells);
    for (int column = 0; column < count; column++)
        ARRAY_PUSH(r->names, memory_text(bytes_of(names[column])));
    return true;
}

static void fail(row_stream *r, const fault *f) {
    statement_fail(&r->statement, f->code == FAULT_NO_SPACE ? "FULL" : "IOERR", "%s", f->text);
    r->error.shortage = f->code == FAULT_UNAVAILABLE;
}

static void spill(row_stream *r) {
    fault f;
    if ((r->spool || (r->spool = spool_open(&f))) &&
        spool_write(r->spool, buffer_bytes(&r->filling), &f))
        r->filling.len = 0;
    else
        fail(r, &f);
}

static void take_row(statement *s, const cell *cells, int count) {
    row_stream *r = stream_of(s);
    if (r->filling.len >= BLOCK_BYTES && !r->error.code)
        spill(r);
    if (r->error.code)
        return;
    buffer_put(&r->filling, '\n'); // a row may have no columns
    for (const cell *c = cells; c < cells + count; c++)
        cell_list_add(&r->filling, c);
}

static void close_cursor(row_stream *r) {
    if (r->cursor)
        r->cursor->close(r->cursor);
    r->cursor = NULL;
}

static void step(row_stream *r) {
    if (!r->cursor->step(r->cursor, &r->statement) || r->error.code)
        close_cursor(r);
}

static void fill(row_stream *r) {
    for (size_t row = 0; r->cursor && row < r->block_rows && r->filling.len < BLOCK_BYTES; row++)
        step(r);
    if (r->block_rows < BLOCK_BYTES)
        r->block_rows *= 2;
}

const statement_error *row_stream_open(transaction *t, statement *s, row_stream **out) {
    row_stream *r = *out = NEW(row_stream);
    s->error = &r->error;
    *r = (row_stream){*s, s, .block_rows = FIRST_BLOCK_ROWS};
    r->statement.shape = SHAPE_ROWS;
    r->statement.parameter = give_parameter;
    r->statement.columns = take_columns;
    r->statement.row = take_row;
    if (flow_store_of(t)->open_cursor)
        r->cursor = flow_store_of(t)->open_cursor(t, &r->statement);
    else
        transaction_run(t, &r->statement);
    transaction_end_statement(t);
    r->caller = NULL;
    fill(r);
    return r->error.code && !r->filling.len ? &r->error : NULL;
}

void row_stream_close(row_stream *r) {
    close_cursor(r);
    spool_close(r->spool);
    for (size_t i = 0; i < r->names.count; i++)
        free(r->names.items[i]);
    free(r->names.items);
    free(r->cells);
    buffer_free(&r->filling);
    buffer_free(&r->reading);
    free(r);
}

static bool read_block(row_stream *r) {
    fault f;
    r->read_bytes = r->reading.len = 0;
    if (r->spool && !spool_read(r->spool, &r->reading, &f)) {
        fail(r, &f);
        return false;
    }
    if (r->reading.len)
        return true;
    if (!r->filling.len)
        fill(r);
    buffer empty = r->reading;
    r->reading = r->filling;
    r->filling = empty;
    return r->reading.len > 0;
}

const cell *row_stream_next(row_stream *r, const statement_error **error) {
    if (r->cursor && r->cursor->in_the_way(r->cursor))
        row_stream_let_go(r);
    if (r->read_bytes == r->reading.len && !read_block(r)) {
        *error = r->error.code ? &r->error : NULL;
        return NULL;
    }
    bytes rest = bytes_after(buffer_bytes(&r->reading), r->read_bytes + 1);
    for (cell *c = r->cells; c < r->cells + r->names.count; c++)
        cell_list_next(&rest, c);
    r->read_bytes = r->reading.len - rest.len;
    return r->cells;
}

const char *const *row_stream_columns(const row_stream *r, int *count) {
    *count = (int)r->names.count;
    return (const char *const *)r->names.items;
}

bool row_stream_holds_connection(const row_stream *r) {
    return r->cursor;
}

void row_stream_let_go(row_stream *r) {
    while (r->cursor)
        step(r);
}
