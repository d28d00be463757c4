#include "table.h"

#include "base/decimal.h"
#include "base/json_scan.h"
#include "modes.h"
#include "order.h"
#include "run.h"

#include <sqlite3.h>

#define MOST_ORDER_BYTES 1024

static sqlite3 *db;
static sqlite3_stmt *begin, *commit, *insert, *set_offset, *find;

static void must(bool succeeded) {
    CHECK(succeeded, "sqlite: %s", sqlite3_errmsg(db));
}

static sqlite3_stmt *prepare(const char *sql) {
    sqlite3_stmt *statement;
    must(sqlite3_prepare_v3(db, sql, -1, SQLITE_PREPARE_PERSISTENT, &statement, NULL) == SQLITE_OK);
    return statement;
}

static void step(sqlite3_stmt *statement) {
    must(sqlite3_step(statement) == SQLITE_DONE);
    sqlite3_reset(statement);
}

static void open_database(const char *setup) {
    sqlite3_config(SQLITE_CONFIG_MEMSTATUS, 0);
    int flags = SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE | SQLITE_OPEN_NOMUTEX;
    must(sqlite3_open_v2(options.path, &db, flags, NULL) == SQLITE_OK);
    sqlite3_busy_timeout(db, 30000);
    must(sqlite3_exec(db, setup, NULL, NULL, NULL) == SQLITE_OK);
    begin = prepare("BEGIN IMMEDIATE");
    commit = prepare("COMMIT");
}

static void insert_bound_row(void) {
    if (sqlite3_get_autocommit(db))
        step(begin);
    step(insert);
}

void table_open(void) {
    open_database("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; PRAGMA secure_delete=OFF;"
                  "CREATE TABLE orders (id INTEGER PRIMARY KEY, customer TEXT, amount REAL);"
                  "CREATE TABLE progress (offset TEXT); INSERT INTO progress VALUES ('')");
    insert = prepare("INSERT INTO orders VALUES (?, ?, ?)");
    set_offset = prepare("UPDATE progress SET offset = ?");
}

static void bind_member(bytes name, bytes value) {
    int64_t id;
    double amount;
    if (bytes_equal(name, BYTES("id")) && decimal_read_integer(value, &id))
        sqlite3_bind_int64(insert, 1, id);
    else if (bytes_equal(name, BYTES("customer")))
        sqlite3_bind_text(insert, 2, value.ptr, (int)value.len, SQLITE_STATIC);
    else if (bytes_equal(name, BYTES("amount")) && decimal_read_double(value, &amount))
        sqlite3_bind_double(insert, 3, amount);
}

void table_insert(bytes body) {
    static _Alignas(16) char text[MOST_ORDER_BYTES + JSON_SCAN_PADDING];
    static json_token tokens[MOST_ORDER_BYTES];
    json_scan scan = {.text = text, .tokens = tokens, .nesting = 1};
    CHECK(body.len <= MOST_ORDER_BYTES && json_scan_text(&scan, body) &&
              tokens->kind == JSON_OBJECT,
          "not a small, flat order: %.*s", BYTES_QUOTE(body));
    for (const json_token *name = tokens + 1; name < tokens + 2 * tokens->length; name += 2)
        bind_member((bytes){text + name->offset, name->length},
                    (bytes){text + name[1].offset, name[1].length});
    insert_bound_row();
}

void table_set_offset(const char *offset) {
    sqlite3_bind_text(set_offset, 1, offset, -1, SQLITE_TRANSIENT);
    step(set_offset);
}

void table_commit(void) {
    step(commit);
}

void table_watch(void) {
    open_database("");
    find = prepare("SELECT 1 FROM orders WHERE id = ?");
}

void table_await(int64_t id) {
    sqlite3_bind_int64(find, 1, id);
    for (int result = SQLITE_DONE; result != SQLITE_ROW; sqlite3_reset(find)) {
        result = sqlite3_step(find);
        must(result == SQLITE_ROW || result == SQLITE_DONE);
    }
}

static void store_orders(void (*store)(bytes body)) {
    buffer body = {0};
    run_start();
    for (int64_t done = 1; done <= options.count; done++) {
        body.len = 0;
        order_body(&body, options.first + done - 1);
        store(buffer_bytes(&body));
        if (done % options.batch == 0 || done == options.count)
            table_commit();
    }
    run_finish();
    buffer_free(&body);
}

void bare_sqlite(void) {
    table_open();
    store_orders(table_insert);
}

static void insert_in_outbox(bytes body) {
    sqlite3_bind_text(insert, 3, body.ptr, (int)body.len, SQLITE_STATIC);
    insert_bound_row();
}

void outbox_produce(void) {
    open_database("PRAGMA synchronous=FULL");
    insert = prepare("INSERT INTO moonbean_outbox (destination, headers, body) "
                     "VALUES (?, json_object('tier', '" ORDER_TIER "', 'region', ?), ?)");
    sqlite3_bind_text(insert, 1, options.destination, -1, SQLITE_STATIC);
    sqlite3_bind_text(insert, 2, options.region, -1, SQLITE_STATIC);
    store_orders(insert_in_outbox);
}
