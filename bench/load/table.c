#include "table.h"

#include "modes.h"
#include "order.h"
#include "run.h"

#include <sqlite3.h>
#include <yajl/yajl_parse.h>

enum { COLUMN_NONE, COLUMN_ID, COLUMN_CUSTOMER, COLUMN_AMOUNT };

static sqlite3 *db;
static sqlite3_stmt *begin, *commit, *insert, *set_offset;
static yajl_handle parser;
static int column; // that the next JSON value belongs in
static buffer customer;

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

static int on_key(void *unused, const unsigned char *text, size_t length) {
    (void)unused;
    bytes key = {(const char *)text, length};
    column = bytes_equal(key, BYTES("id"))         ? COLUMN_ID
             : bytes_equal(key, BYTES("customer")) ? COLUMN_CUSTOMER
             : bytes_equal(key, BYTES("amount"))   ? COLUMN_AMOUNT
                                                   : COLUMN_NONE;
    return true;
}

static int on_integer(void *unused, long long value) {
    (void)unused;
    return !column || sqlite3_bind_int64(insert, column, value) == SQLITE_OK;
}

static int on_double(void *unused, double value) {
    (void)unused;
    return !column || sqlite3_bind_double(insert, column, value) == SQLITE_OK;
}

static int on_string(void *unused, const unsigned char *text, size_t length) {
    (void)unused;
    if (column != COLUMN_CUSTOMER)
        return true;
    customer.len = 0;
    buffer_append(&customer, (bytes){(const char *)text, length});
    return sqlite3_bind_text(insert, column, customer.ptr, (int)length, SQLITE_STATIC) == SQLITE_OK;
}

void table_open(void) {
    static const yajl_callbacks callbacks = {.yajl_map_key = on_key,
                                             .yajl_integer = on_integer,
                                             .yajl_double = on_double,
                                             .yajl_string = on_string};
    open_database("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; PRAGMA secure_delete=OFF;"
                  "CREATE TABLE orders (id INTEGER PRIMARY KEY, customer TEXT, amount REAL);"
                  "CREATE TABLE progress (offset TEXT); INSERT INTO progress VALUES ('')");
    insert = prepare("INSERT INTO orders VALUES (?, ?, ?)");
    set_offset = prepare("UPDATE progress SET offset = ?");
    // One parser reads all the orders as a stream, so that none costs an allocation.
    parser = yajl_alloc(&callbacks, NULL, NULL);
    yajl_config(parser, yajl_allow_multiple_values, 1);
    yajl_config(parser, yajl_dont_validate_strings, 1);
}

void table_insert(bytes body) {
    CHECK(yajl_parse(parser, (const unsigned char *)body.ptr, body.len) == yajl_status_ok,
          "not JSON: %.*s", BYTES_QUOTE(body));
    insert_bound_row();
}

void table_set_offset(const char *offset) {
    sqlite3_bind_text(set_offset, 1, offset, -1, SQLITE_TRANSIENT);
    step(set_offset);
}

void table_commit(void) {
    step(commit);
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
