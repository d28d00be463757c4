#include "store/outbox_table.h"

#include "base/memory.h"
#include "store/query.h"

enum { ANY_ROW, ROWS, DELETE_ROWS, SET_ASIDE };

static const char *const statements[] = {
    [ANY_ROW] = "SELECT 1 FROM main." OUTBOX_TABLE " WHERE id > ? LIMIT 1",
    [ROWS] = "SELECT id, destination, body, headers FROM main." OUTBOX_TABLE
             " WHERE id > ? AND id <= ? ORDER BY id",
    [DELETE_ROWS] = "DELETE FROM main." OUTBOX_TABLE " WHERE id BETWEEN ? AND ?",
    [SET_ASIDE] = "INSERT INTO main." OUTBOX_OVERSIZE_TABLE " SELECT * FROM main." OUTBOX_TABLE
                  " WHERE id = ?",
};

struct outbox_table {
    store *store;
    sqlite3 *reader;
    query_set *reads, *writes;
};

outbox_table *outbox_table_open(store *s, fault *f) {
    sqlite3 *reader = store_connect(s, f);
    if (!reader)
        return NULL;
    outbox_table *t = NEW(outbox_table);
    *t = (outbox_table){s, reader, query_open(reader, statements, COUNT_OF(statements)),
                        query_open(store_db(s), statements, COUNT_OF(statements))};
    return t;
}

void outbox_table_close(outbox_table *t) {
    if (!t)
        return;
    store_acquire(t->store);
    query_close(t->writes);
    store_release(t->store);
    query_close(t->reads);
    sqlite3_close(t->reader);
    free(t);
}

const char *outbox_table_wal_path(const outbox_table *t) {
    return sqlite3_filename_wal(sqlite3_db_filename(t->reader, "main"));
}

bool outbox_table_has_more(outbox_table *t, int64_t after_id, bool *more, fault *f) {
    int64_t any = 0;
    bool read = query_integer(t->reads, ANY_ROW, Q_ARGS(Q_INT(after_id)), &any, f);
    *more = any;
    return read;
}

typedef struct {
    bool (*visit)(const outbox_row *row, void *user);
    void *user;
} visitor;

static bool visit_columns(sqlite3_stmt *columns, void *user) {
    const visitor *v = user;
    outbox_row row = {sqlite3_column_int64(columns, 0), query_bytes(columns, 1),
                      query_bytes(columns, 2), query_bytes(columns, 3)};
    return v->visit(&row, v->user);
}

bool outbox_table_each(outbox_table *t, int64_t after_id, int64_t last_id,
                       bool (*visit)(const outbox_row *row, void *user), void *user, fault *f) {
    return query_each(t->writes, ROWS, Q_ARGS(Q_INT(after_id), Q_INT(last_id)), visit_columns,
                      &(visitor){visit, user}, f);
}

bool outbox_table_delete(outbox_table *t, int64_t first_id, int64_t last_id, fault *f) {
    return query_run(t->writes, DELETE_ROWS, Q_ARGS(Q_INT(first_id), Q_INT(last_id)), f);
}

bool outbox_table_set_aside(outbox_table *t, int64_t id, fault *f) {
    return query_run(t->writes, SET_ASIDE, Q_ARGS(Q_INT(id)), f);
}
