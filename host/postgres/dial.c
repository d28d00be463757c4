#include "postgres/dial.h"

#include "base/clock.h"
#include "base/log.h"
#include "postgres/connection.h"
#include "postgres/errand.h"
#include "postgres/prepared.h"

#define GREETING_PATIENCE_MS 10000
#define SYSTEM_AUTHORITIES "/etc/ssl/certs/ca-certificates.crt"

static const size_t text_fields[] = {
    offsetof(pg_settings, url),      offsetof(pg_settings, user),
    offsetof(pg_settings, password), offsetof(pg_settings, database),
    offsetof(pg_settings, ca),       offsetof(pg_settings, certificate),
    offsetof(pg_settings, key),
};

static const char **text_field(const pg_settings *settings, size_t i) {
    return (const char **)((const char *)settings + text_fields[i]);
}

pg_settings *pg_settings_copy(const pg_settings *settings) {
    size_t size = sizeof *settings;
    for (size_t i = 0; i < COUNT_OF(text_fields); i++)
        size += bytes_of(*text_field(settings, i)).len + 1;
    pg_settings *copy = memory_alloc(size);
    *copy = *settings;
    char *room = (char *)(copy + 1);
    for (size_t i = 0; i < COUNT_OF(text_fields); i++) {
        const char *text = *text_field(settings, i);
        if (text) {
            *text_field(copy, i) = room;
            room = stpcpy(room, text) + 1;
        }
    }
    return copy;
}

bool pg_settings_equal(const pg_settings *a, const pg_settings *b) {
    for (size_t i = 0; i < COUNT_OF(text_fields); i++)
        if (!bytes_equal(bytes_of(*text_field(a, i)), bytes_of(*text_field(b, i))))
            return false;
    return a->tls == b->tls && a->pool_size == b->pool_size;
}

typedef struct {
    pg_errand errand;
    pg_settings *settings;
    PGconn *conn;
} call;

static void connect_and_wait(pg_errand *errand) {
    call *self = CONTAINER_OF(errand, call, errand);
    const pg_settings *settings = self->settings;
    // The URL overrides those before it, and those after it override the URL, unless they are NULL.
    const char *const options[][2] = {
        {"fallback_application_name", "moonbean"},
        {"target_session_attrs", "read-write"},
        {"connect_timeout", "5"},
        {"keepalives_idle", "5"},
        {"keepalives_interval", "2"},
        {"keepalives_count", "5"},
        {"sslrootcert", settings->tls ? SYSTEM_AUTHORITIES : NULL},
        {"dbname", settings->url},
        {"dbname", settings->database},
        {"user", settings->user},
        {"password", settings->password},
        {"sslmode", settings->tls ? "verify-full" : NULL},
        {"sslrootcert", settings->ca},
        {"sslcert", settings->certificate},
        {"sslkey", settings->key},
        {"client_encoding", "UTF8"},
    };
    const char *keys[COUNT_OF(options) + 1] = {0}, *values[COUNT_OF(options) + 1] = {0};
    for (size_t i = 0; i < COUNT_OF(options); i++) {
        keys[i] = options[i][0];
        values[i] = options[i][1];
    }
    self->conn = libpq.PQconnectdbParams(keys, values, true);
}

static void end_call(pg_errand *errand) {
    call *self = CONTAINER_OF(errand, call, errand);
    libpq.PQfinish(self->conn);
    free(self->settings);
    free(self);
}

static PGconn *reach(pg_settings *settings, const atomic_bool *stop, pg_error *e) {
    fault f;
    if (!libpq_load(&f)) {
        free(settings);
        pg_error_set(e, PG_LOST, "%s", f.text);
        return NULL;
    }
    call *self = NEW(call);
    *self = (call){{.run = connect_and_wait, .destroy = end_call}, .settings = settings};
    if (!pg_errand_start(&self->errand, &f)) {
        pg_error_set(e, PG_LOST, "%s", f.text);
        return NULL;
    }
    int64_t since_ns = clock_monotonic_ns();
    bool done = false;
    while (!done && !(stop && *stop) && !pg_hurried(since_ns))
        done = pg_errand_done(&self->errand, true);
    PGconn *conn = NULL;
    if (done && libpq.PQstatus(self->conn) == CONNECTION_OK) {
        conn = self->conn;
        self->conn = NULL;
    } else {
        pg_error_set(e, PG_LOST, "%s", done ? libpq.PQerrorMessage(self->conn) : "no answer yet");
    }
    pg_errand_drop(&self->errand);
    return conn;
}

static void take_notice(void *user, const PGresult *notice) {
    pipeline *p = user;
    // The commit that follows this warning is reported as a success, but a failover may undo it.
    const char *origin = libpq.PQresultErrorField(notice, PG_DIAG_SOURCE_FUNCTION);
    if (bytes_equal(bytes_of(origin), BYTES("SyncRepWaitForLSN")))
        p->unreplicated = true;
    log_debug("%s says: %s", p->public.server_name,
              libpq.PQresultErrorField(notice, PG_DIAG_MESSAGE_PRIMARY));
}

// The assignments that this server needs: so that SQL and values mean the same everywhere, that a
// commit lasts, and that an account named like our schema does not put its tables there.
#define NEEDED_SETTINGS                                                                            \
    "SELECT name || ' = ' || wanted FROM (VALUES"                                                  \
    " ('DateStyle', '^ISO', 'ISO'),"                                                               \
    " ('IntervalStyle', '^postgres$', 'postgres'),"                                                \
    " ('TimeZone', '^(Etc/)?UTC$', 'UTC'),"                                                        \
    " ('extra_float_digits', '^[1-3]', '3'),"                                                      \
    " ('bytea_output', 'hex', 'hex'),"                                                             \
    " ('array_nulls', 'on', 'on'),"                                                                \
    " ('standard_conforming_strings', 'on', 'on'),"                                                \
    " ('synchronous_commit', '^(?!off)', 'on'),"                                                   \
    " ('search_path', CASE current_user WHEN 'moonbean' THEN '^(?!.*[$]user)' END,"                \
    "  replace(current_setting('search_path'), '$user', '$nobody'))"                               \
    ") AS need(name, met, wanted) WHERE current_setting(name) !~ met"

static void assign(pipeline *p, bytes assignment) {
    buffer sql = {0};
    buffer_printf(&sql, "SET %s%s%c", p->public.pooled ? "LOCAL " : "", assignment.ptr, 0);
    if (p->public.pooled) {
        ARRAY_PUSH(p->preamble, sql.ptr);
    } else {
        pg_send(&p->public, sql.ptr, PG_NO_VALUES);
        buffer_free(&sql);
    }
}

static bool greet(pipeline *p, pg_error *e) {
    pg_connection *c = &p->public;
    pg_rows *process, *needed;
    pg_ask(c, "SELECT pg_backend_pid()", PG_NO_VALUES, &process);
    pg_ask(c, NEEDED_SETTINGS, PG_NO_VALUES, &needed);
    bool answered = pg_await(c, e);
    // A pooler makes up the number that it greets a client with.
    c->pooled = !answered || pg_integer(process, 0, 0) != libpq.PQbackendPID(p->conn);
    prepared_free_all(p);
    for (int row = 0; answered && row < pg_row_count(needed); row++)
        assign(p, pg_bytes(needed, row, 0));
    pg_rows_free(process);
    pg_rows_free(needed);
    return answered && pg_await(c, e);
}

pipeline *pg_dial(pg_server *s, const char *name, pg_settings *settings, const atomic_bool *stop,
                  pg_error *e) {
    PGconn *conn = reach(settings, stop, e);
    if (!conn)
        return NULL;
    pipeline *p = NEW(pipeline);
    p->public = (pg_connection){stop, GREETING_PATIENCE_MS, .server = s, .server_name = name,
                                .pooled = true};
    p->conn = conn;
    libpq.PQsetNoticeReceiver(conn, take_notice, p);
    libpq.PQsetnonblocking(conn, true);
    libpq.PQenterPipelineMode(conn);
    if (greet(p, e))
        return p;
    e->kind = PG_LOST;
    pg_hang_up(p);
    return NULL;
}

void pg_hang_up(pipeline *p) {
    pipeline_abandon(p, &(pg_error){.kind = PG_LOST});
    prepared_free_all(p);
    buffer_free(&p->scratch);
    free(p->owed.items);
    while (p->preamble.count)
        free(p->preamble.items[--p->preamble.count]);
    free(p->preamble.items);
    free(p->values.items);
    buffer_free(&p->value_room);
    buffer_free(&p->table_room);
    while (p->column_rooms.count)
        buffer_free(&p->column_rooms.items[--p->column_rooms.count]);
    free(p->column_rooms.items);
    free(p);
}
