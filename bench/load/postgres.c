// The usual way to fill PostgreSQL exactly once: for each message a transaction, an inbox row and
// the order's row. The messages come from memory, so no broker is paid for.
#include "base/json_scan.h"
#include "base/memory.h"
#include "modes.h"
#include "order.h"
#include "postgres/libpq.h"
#include "run.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>

#define MOST_ORDER_BYTES 1024
#define VALUE_SIZE 32

enum { BEGIN, INBOX, ORDER, COMMIT, STATEMENTS };

static const struct {
    const char *name, *sql;
    int parameters;
} statements[STATEMENTS] = {
    [BEGIN] = {"begin", "BEGIN", 0},
    [INBOX] = {"inbox", "INSERT INTO inbox VALUES ($1) ON CONFLICT DO NOTHING", 1},
    [ORDER] = {"order", "INSERT INTO orders VALUES ($1, $2, $3)", 3},
    [COMMIT] = {"commit", "COMMIT", 0},
};

static _Atomic int64_t taken;

// Returns whether it changed a row.
static bool must(PGconn *conn, PGresult *result) {
    CHECK(libpq.PQresultStatus(result) == PGRES_COMMAND_OK, "%s", libpq.PQerrorMessage(conn));
    bool changed = *libpq.PQcmdTuples(result) == '1';
    libpq.PQclear(result);
    while ((result = libpq.PQgetResult(conn)))
        libpq.PQclear(result);
    return changed;
}

static bool execute(PGconn *conn, int which, const char *const *values) {
    libpq.PQsendQueryPrepared(conn, statements[which].name, statements[which].parameters, values,
                              NULL, NULL, 0);
    return must(conn, libpq.PQgetResult(conn));
}

static PGconn *connect_and_prepare(void) {
    PGconn *conn = libpq.PQconnectdbParams((const char *[]){"dbname", NULL},
                                           (const char *[]){options.path, NULL}, true);
    for (int i = 0; i < STATEMENTS; i++) {
        libpq.PQsendPrepare(conn, statements[i].name, statements[i].sql, 0, NULL);
        must(conn, libpq.PQgetResult(conn));
    }
    return conn;
}

// An order's first three members are its id, customer and amount.
static void parse(bytes body, char values[][VALUE_SIZE]) {
    _Alignas(16) char text[MOST_ORDER_BYTES + JSON_SCAN_PADDING];
    json_token tokens[MOST_ORDER_BYTES];
    json_scan scan = {.text = text, .tokens = tokens, .nesting = 1};
    CHECK(body.len <= MOST_ORDER_BYTES && json_scan_text(&scan, body), "not a small, flat order");
    for (int i = 0; i < statements[ORDER].parameters; i++) {
        const json_token *value = &tokens[2 + 2 * i];
        snprintf(values[i], VALUE_SIZE, "%.*s", (int)value->length, text + value->offset);
    }
}

static void *consume(void *conn) {
    buffer body = {0};
    char texts[3][VALUE_SIZE];
    const char *values[] = {texts[0], texts[1], texts[2]};
    for (int64_t index; (index = taken++) < options.count; body.len = 0) {
        order_body(&body, options.first + index);
        parse(buffer_bytes(&body), texts);
        execute(conn, BEGIN, NULL);
        if (execute(conn, INBOX, values))
            execute(conn, ORDER, values);
        execute(conn, COMMIT, NULL);
    }
    buffer_free(&body);
    return NULL;
}

void postgres_consume(void) {
    fault f;
    CHECK(libpq_load(&f), "%s", f.text);
    struct {
        PGconn *conn;
        pthread_t thread;
    } *consumers = memory_alloc((size_t)options.connections * sizeof *consumers);
    for (int64_t i = 0; i < options.connections; i++)
        consumers[i].conn = connect_and_prepare();
    run_start();
    for (int64_t i = 0; i < options.connections; i++)
        CHECK(pthread_create(&consumers[i].thread, NULL, consume, consumers[i].conn) == 0,
              "cannot start a thread");
    for (int64_t i = 0; i < options.connections; i++)
        pthread_join(consumers[i].thread, NULL);
    run_finish();
    for (int64_t i = 0; i < options.connections; i++)
        libpq.PQfinish(consumers[i].conn);
    free(consumers);
}
