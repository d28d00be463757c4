// moonbean.native.relay
#include "base/memory.h"
#include "broker/broker.h"
#include "message/destination.h"
#include "message/whole_copy.h"
#include "postgres/record.h"
#include "postgres/server.h"
#include "postgres/timers.h"
#include "runtime/runtime.h"

// In the order in which they were sent, which is the low bytes of a place.
#define LIST_SQL "SELECT " PG_RECORD_COLUMNS ", queue FROM moonbean.messages ORDER BY place << 8"
#define DELETE_SQL "DELETE FROM moonbean.messages WHERE queue = $1 AND place = $2"
#define QUEUE_COLUMN 12

typedef struct {
    broker *broker;
    pg_connection *connection;
    pg_record_reader reader;
    unsigned moved;
} relay;

// What was for an outside system goes where a host would keep it for that system's link.
static message *as_sent_here(relay *r, bytes queue, const message *m) {
    draft *d = &r->reader.draft;
    buffer route = {0};
    draft_begin_whole(d, m, 0);
    if (!bytes_start_with(queue, BYTES(PENDING_LOCAL_PREFIX))) {
        buffer_append(&route, BYTES(OUTBOUND_PREFIX));
        buffer_append(&route, bytes_start_with(queue, BYTES(PENDING_PREFIX))
                                  ? bytes_after(queue, sizeof PENDING_PREFIX - 1)
                                  : bytes_of(pg_server_name(r->connection->server)));
        draft_field(d, FIELD_ROUTE, buffer_bytes(&route));
    }
    message *copy = draft_finish_whole(d, message_body(m));
    buffer_free(&route);
    return copy;
}

static bool move(relay *r, const pg_rows *rows, int row, fault *f) {
    bytes queue = pg_bytes(rows, row, QUEUE_COLUMN);
    pg_record record = pg_record_read(&r->reader, queue, rows, row);
    message *m = as_sent_here(r, queue, record.message);
    free(record.message);
    if (!broker_submit_and_wait(r->broker, &(submission){.messages = &m, .message_count = 1}, f))
        return f->code == FAULT_FULL; // it waits for room, as it would on a host
    pg_send(r->connection, DELETE_SQL, PG_VALUES(PG_BYTES(queue), PG_INTEGER(record.place)));
    r->moved++;
    return true;
}

static int collect(lua_State *L) {
    relay r = {.broker = runtime_check_handle(L, 1)};
    pg_error e;
    fault f;
    pg_server *server = pg_server_named(luaL_checkstring(L, 2));
    pg_firing firing;
    if (!pg_timers_fire(server, NULL, &firing, &f))
        return runtime_push_fault(L, &f);
    r.connection = pg_take(server, PG_FOR_LINKS, NULL, &e);
    pg_rows *rows = r.connection ? pg_query(r.connection, LIST_SQL, PG_NO_VALUES, &e) : NULL;
    bool sound = rows || pg_error_fault(&e, &f);
    for (int row = 0; sound && row < pg_row_count(rows); row++)
        sound = move(&r, rows, row, &f);
    sound = sound && (pg_await(r.connection, &e) || pg_error_fault(&e, &f));
    pg_rows_free(rows);
    pg_release(r.connection);
    pg_record_reader_free(&r.reader);
    if (!sound)
        return runtime_push_fault(L, &f);
    lua_pushnumber(L, (double)(r.moved + firing.fired));
    lua_pushnumber(L, firing.next_in_ms > 0 ? (double)firing.next_in_ms : 1);
    return 2;
}

int luaopen_relay(lua_State *L) {
    static const luaL_Reg functions[] = {{"collect", collect}, {0}};
    luaL_newlib(L, functions);
    return 1;
}
