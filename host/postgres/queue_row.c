#include "postgres/queue_row.h"

#include "base/hash_table.h"
#include "postgres/server.h"

#define FINISH_SQL "SELECT moonbean.finish($1::text, $2::int8[], $3::bytea[])"
#define LOOK_SQL                                                                                   \
    "SELECT n - 1 FROM unnest($1::text[], $2::int8[], $3::bytea[])"                                \
    " WITH ORDINALITY AS wanted (queue, place, id, n)"                                             \
    " WHERE NOT EXISTS (SELECT FROM moonbean.messages m WHERE m.queue = wanted.queue COLLATE "     \
    "\"C\""                                                                                        \
    " AND m.place = wanted.place AND uuid_send(m.id) = wanted.id OFFSET 0)"

// The queue's name follows it.
typedef struct {
    uint64_t server;
    int64_t place;
    char id[16];
} identity_head;

static uint64_t mark_of(const pg_server *s) {
    const char *name = pg_server_name(s);
    return XXH3_64bits(name, strlen(name));
}

void pg_queue_identity(const pg_server *s, const pg_queue_row *row, buffer *identity) {
    identity_head head = {.server = mark_of(s), .place = row->place};
    memcpy(head.id, row->id.ptr, sizeof head.id);
    identity->len = 0;
    buffer_append(identity, (bytes){(const char *)&head, sizeof head});
    buffer_append(identity, row->queue);
}

bool pg_queue_row_of(const pg_server *s, bytes identity, pg_queue_row *row) {
    identity_head head;
    if (identity.len <= sizeof head)
        return false;
    memcpy(&head, identity.ptr, sizeof head);
    *row = (pg_queue_row){bytes_after(identity, sizeof head),
                          {identity.ptr + offsetof(identity_head, id), sizeof head.id},
                          head.place};
    return head.server == mark_of(s);
}

void pg_queue_finish(pg_connection *c, const pg_queue_row *rows, size_t count) {
    buffer places = {0}, ids = {0};
    for (size_t first = 0, i = 0; first < count; first = i) {
        pg_array_start(&places, PG_INT8);
        pg_array_start(&ids, PG_BYTEA);
        for (; i < count && bytes_equal(rows[i].queue, rows[first].queue); i++) {
            pg_array_add_integer(&places, rows[i].place);
            pg_array_add(&ids, rows[i].id);
        }
        pg_send(c, FINISH_SQL,
                PG_VALUES(PG_BYTES(rows[first].queue), PG_BYTES(buffer_bytes(&places)),
                          PG_BYTES(buffer_bytes(&ids))));
    }
    buffer_free(&places);
    buffer_free(&ids);
}

bool pg_queue_look(pg_connection *c, const pg_queue_row *rows, size_t count, bool *finished,
                   pg_error *e) {
    buffer queues = {0}, places = {0}, ids = {0};
    pg_array_start(&queues, PG_TEXT_TYPE);
    pg_array_start(&places, PG_INT8);
    pg_array_start(&ids, PG_BYTEA);
    for (size_t i = 0; i < count; i++) {
        pg_array_add(&queues, rows[i].queue);
        pg_array_add_integer(&places, rows[i].place);
        pg_array_add(&ids, rows[i].id);
    }
    pg_rows *gone;
    pg_begin(c, PG_READ_ONLY);
    pg_send(c, "SET LOCAL enable_seqscan = off", PG_NO_VALUES);
    pg_ask(c, LOOK_SQL,
           PG_VALUES(PG_BYTES(buffer_bytes(&queues)), PG_BYTES(buffer_bytes(&places)),
                     PG_BYTES(buffer_bytes(&ids))),
           &gone);
    bool looked = pg_commit(c, e);
    memset(finished, 0, count * sizeof *finished);
    for (int row = 0; looked && row < pg_row_count(gone); row++)
        finished[pg_integer(gone, row, 0)] = true;
    pg_rows_free(gone);
    buffer_free(&queues);
    buffer_free(&places);
    buffer_free(&ids);
    return looked;
}
