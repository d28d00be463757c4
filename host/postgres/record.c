#include "postgres/record.h"

#include "base/clock.h"
#include "base/json_scan.h"
#include "base/limit.h"
#include "base/memory.h"
#include "message/destination.h"
#include "message/whole_copy.h"

#include <endian.h>

#define STORE_SQL                                                                                  \
    "SELECT moonbean.store($1::text[], $2::int4[], $3::int8[], $4::int8[], $5::bytea[],"           \
    " $6::bytea[], $7::bytea[], $8::bytea[], $9::bytea[])"
#define OF_ONE_HOST (1U << FIELD_ROUTE | 1U << FIELD_SOURCE | 1U << FIELD_IDENTITY)
#define HEADERS_TOO_LARGE "the headers are larger than limits.headers"

enum { PLACE, ID, ATTEMPTS, DEATHS, SENT, DUE, EXPIRES, IS_TEXT, TOPIC, HEADERS, RECORD, BODY };

// The headers are one object of strings, which moonbean.send has checked.
static const char *read_headers(pg_record_reader *r, bytes json) {
    if (json.len > JSON_SCAN_MAX_BYTES)
        return HEADERS_TOO_LARGE;
    r->scratch.len = 0;
    json_scan scan =
        json_scan_in(buffer_extend(&r->scratch, json_scan_room(json.len, 1)), json.len, 1);
    if (!json_scan_text(&scan, json) || scan.tokens->kind != JSON_OBJECT)
        return "its row's headers are not a flat JSON object";
    size_t size = 0;
    for (const json_token *t = scan.tokens + 1; t < scan.tokens + scan.token_count; t += 2) {
        bytes name = {scan.text + t[0].offset, t[0].length};
        bytes text = {scan.text + t[1].offset, t[1].length};
        if (t[1].kind != JSON_STRING || !draft_header(&r->draft, name, text, &(fault){0}))
            return "its row has a header that moonbean.send would have refused";
        size += name.len + text.len;
    }
    return size > limits.header_bytes ? HEADERS_TOO_LARGE : NULL;
}

// A record is a message less its body and its padding. This puts it back together in the scratch.
static const message *read_record(pg_record_reader *r, bytes record) {
    if (record.len < sizeof(message))
        return NULL;
    size_t size = (record.len + 7) & ~(size_t)7;
    r->scratch.len = 0;
    message *m = memcpy(buffer_extend(&r->scratch, size), record.ptr, record.len);
    m->size = (uint32_t)size;
    m->body_len = 0;
    return message_valid(m, size) ? m : NULL;
}

static message_id id_of(bytes uuid) {
    message_id id;
    memcpy(&id, uuid.ptr, sizeof id);
    return (message_id){be64toh(id.process), be64toh(id.serial)};
}

static message *from_sql(pg_record_reader *r, bytes destination, const pg_rows *rows, int row,
                         const char **defect) {
    draft *d = &r->draft;
    bytes headers = pg_bytes(rows, row, HEADERS);
    draft_begin(d);
    d->unlimited = true;
    d->body_type = pg_integer(rows, row, IS_TEXT) ? BODY_TEXT : BODY_BYTES;
    draft_field(d, FIELD_DESTINATION, destination);
    if (headers.ptr)
        *defect = read_headers(r, headers);
    int64_t expires_ms = pg_integer(rows, row, EXPIRES), due_ms = pg_integer(rows, row, DUE);
    d->expiration_ms = expires_ms > 0 ? expires_ms : 0;
    d->delay_ms = 0;
    message *m = draft_finish(d, pg_bytes(rows, row, BODY), &(fault){0});
    m->id = id_of(pg_bytes(rows, row, ID));
    m->timestamp_ms = pg_integer(rows, row, SENT);
    m->delivery_time_ms = due_ms ? due_ms : m->timestamp_ms;
    return m;
}

pg_record pg_record_read(pg_record_reader *r, bytes queue, const pg_rows *rows, int row) {
    pg_record out = {.place = pg_integer(rows, row, PLACE),
                     .id = pg_bytes(rows, row, ID),
                     .attempts = (unsigned)pg_integer(rows, row, ATTEMPTS),
                     .deaths = (unsigned)pg_integer(rows, row, DEATHS)};
    bytes record = pg_bytes(rows, row, RECORD), topic = pg_bytes(rows, row, TOPIC);
    bytes destination = topic.ptr ? topic : queue;
    const message *head = record.ptr ? read_record(r, record) : NULL;
    if (!head) {
        out.message = from_sql(r, destination, rows, row, &out.defect);
        if (record.ptr)
            out.defect = "its row's record is damaged";
        return out;
    }
    // In the host's own queues, the message keeps the destination that it was sent with.
    bool named = topic.ptr || bytes_start_with(queue, BYTES(QUEUE_PREFIX));
    draft_begin_whole(&r->draft, head, OF_ONE_HOST | (named ? 1U << FIELD_DESTINATION : 0));
    draft_field(&r->draft, FIELD_DESTINATION, destination);
    out.message = draft_finish_whole(&r->draft, pg_bytes(rows, row, BODY));
    return out;
}

void pg_record_reader_free(pg_record_reader *r) {
    draft_free(&r->draft);
    buffer_free(&r->scratch);
}

void pg_batch_add(pg_batch *b, bytes target, const message *m, bytes dedup_id) {
    static const pg_type types[] = {PG_TEXT_TYPE, PG_INT4,  PG_INT8,  PG_INT8, PG_BYTEA,
                                    PG_BYTEA,     PG_BYTEA, PG_BYTEA, PG_BYTEA};
    for (size_t i = 0; !b->count && i < COUNT_OF(types); i++)
        pg_array_start(&b->columns[i], types[i]);
    b->count++;
    // What is left of the delay, so that the two machines' clocks need not agree.
    int64_t delay_ms =
        m->delivery_time_ms > m->timestamp_ms ? m->delivery_time_ms - clock_wall_ms() : 0;
    buffer *column = b->columns;
    pg_array_add(column++, target);
    pg_array_add_integer(column++, m->priority);
    pg_array_add_integer(column++, delay_ms > 0 ? delay_ms : 0);
    pg_array_add_integer(column++, m->expiration_ms);
    pg_array_add(column++, message_field(m, FIELD_GROUP_ID));
    pg_array_add(column++, dedup_id);
    pg_array_add(column++, message_field(m, FIELD_TIMER_KEY));
    pg_array_add(column++, (bytes){(const char *)m, sizeof *m + m->fields_len});
    pg_array_add(column, message_body(m));
}

void pg_batch_send(pg_batch *b, pg_connection *c) {
    pg_value values[COUNT_OF(b->columns)];
    for (size_t i = 0; i < COUNT_OF(values); i++)
        values[i] = PG_BYTES(buffer_bytes(&b->columns[i]));
    if (b->count)
        pg_send(c, STORE_SQL, (pg_values){values, COUNT_OF(values)});
    pg_batch_free(b);
}

void pg_batch_free(pg_batch *b) {
    for (size_t i = 0; i < COUNT_OF(b->columns); i++)
        buffer_free(&b->columns[i]);
    *b = (pg_batch){0};
}
