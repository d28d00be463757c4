#include "postgres/visit.h"

#include "postgres/schema.h"

pg_connection *pg_visit_begin(pg_server *s, const atomic_bool *stop, pg_error *e) {
    pg_connection *c = pg_take(s, PG_FOR_LINKS, stop && !*stop ? stop : NULL, e);
    if (!c || !pg_schema_ensure(c, e)) {
        pg_release(c);
        return NULL;
    }
    c->stop = NULL;
    pg_begin(c, PG_READ_COMMITTED);
    return c;
}

bool pg_visit_end(pg_connection *c, pg_error *e) {
    bool committed = pg_commit(c, e);
    pg_release(c);
    return committed;
}

pg_rows *pg_visit(pg_server *s, const atomic_bool *stop, const char *sql, pg_values values,
                  fault *f) {
    pg_error e;
    pg_rows *rows = NULL;
    pg_connection *c = pg_visit_begin(s, stop, &e);
    if (c)
        pg_ask(c, sql, values, &rows);
    if (c && pg_visit_end(c, &e))
        return rows;
    pg_rows_free(rows);
    pg_error_fault(&e, f);
    return NULL;
}
