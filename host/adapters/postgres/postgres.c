// The postgres adapter: queues and topics in the tables of host/postgres/schema/.
#include "adapters/inbound.h"
#include "adapters/outbound.h"
#include "adapters/postgres/holder.h"
#include "postgres/libpq.h"
#include "postgres/queue_row.h"
#include "postgres/sends.h"
#include "postgres/visit.h"

// The last three of these deaths were with no other message; see moonbean.take.
#define MOST_DEATHS 6

typedef struct {
    adapter_link *link;
    pg_server *server;
    // Inbound.
    holder *holder;
    bool clean; // it has no messages left from a lease that was lost
    pg_record_reader reader;
    buffer identity;
    // Outbound.
    pg_batch batch;
    ARRAY(uint64_t) serials;
} session;

static void *open_session(adapter_link *l, fault *f) {
    session s = {.link = l, .server = pg_server_named(l->options.connection)};
    if (l->in) {
        if (!(s.holder = holder_open(l, l->options.destination, f)))
            return NULL;
        inbound_lease(l->in, link_number(l, "lease"));
        s.clean = holder_resumed(s.holder);
    } else {
        pg_rows *rows = pg_visit(s.server, &l->stopping, "SELECT", PG_NO_VALUES, f);
        if (!rows)
            return NULL;
        pg_rows_free(rows);
    }
    return memcpy(NEW(session), &s, sizeof s);
}

static void close_session(void *self) {
    session *s = self;
    if (s->holder)
        holder_close(s->holder);
    pg_record_reader_free(&s->reader);
    buffer_free(&s->identity);
    pg_batch_free(&s->batch);
    free(s->serials.items);
    free(s);
}

static void deliver(session *s, const pg_rows *rows, int row) {
    bytes queue = bytes_of(s->link->options.destination);
    pg_record r = pg_record_read(&s->reader, queue, rows, row);
    pg_queue_identity(s->server, &(pg_queue_row){queue, r.id, r.place}, &s->identity);
    arrival a = {
        .receipt = {(const char *)&r.place, sizeof r.place},
        .identity = buffer_bytes(&s->identity),
        .attempts = r.attempts,
        .defect = r.deaths >= MOST_DEATHS ? "hosts died again and again while they had this message"
                                          : r.defect,
    };
    inbound_deliver_whole(s->link->in, r.message, &a);
    free(r.message);
}

static bool pump_inbound(session *s, const demand *d, int timeout_ms, fault *f) {
    s->clean = s->clean || inbound_hand_back(s->link->in);
    pg_rows *rows;
    if (!holder_pump(s->holder, s->clean ? d : &(demand){0}, timeout_ms, &rows, f))
        return false;
    for (int row = 0; rows && row < pg_row_count(rows); row++)
        deliver(s, rows, row);
    pg_rows_free(rows);
    return true;
}

static bool pump_outbound(session *s, int timeout_ms, fault *f) {
    if (!s->serials.count) {
        link_wait(s->link, -1, timeout_ms);
        return true;
    }
    pg_error e;
    pg_connection *c = pg_visit_begin(s->server, &s->link->stopping, &e);
    if (c)
        pg_batch_send(&s->batch, c);
    if (!c || !pg_visit_end(c, &e))
        return pg_error_fault(&e, f);
    for (size_t i = 0; i < s->serials.count; i++)
        outbound_confirm(s->link->out, s->serials.items[i]);
    s->serials.count = 0;
    return true;
}

static bool pump(void *self, const demand *d, int timeout_ms, fault *f) {
    return d ? pump_inbound(self, d, timeout_ms, f) : pump_outbound(self, timeout_ms, f);
}

static int64_t place_of(bytes receipt) {
    int64_t place;
    memcpy(&place, receipt.ptr, sizeof place);
    return place;
}

static void acknowledge(void *self, bytes receipt) {
    holder_finish(((session *)self)->holder, place_of(receipt));
}

// On a queue, another listener may want it.
static void pass_over(void *self, bytes receipt) {
    session *s = self;
    (link_text(s->link, "topic") ? holder_finish : holder_pass_over)(s->holder, place_of(receipt));
}

static void retrying(void *self, bytes receipt, unsigned attempts) {
    holder_retrying(((session *)self)->holder, place_of(receipt), attempts);
}

static bool send_message(void *self, const departure *d, fault *f) {
    (void)f;
    session *s = self;
    char scratch[DESTINATION_SIZE];
    bytes target, own_id = message_field(d->message, FIELD_DEDUP_ID);
    fault refusal;
    if (pg_sends_target(d->message, scratch, &target, &refusal)) {
        pg_batch_add(&s->batch, target, d->message, own_id.ptr ? own_id : d->dedup_id);
        ARRAY_PUSH(s->serials, d->serial);
    } else {
        outbound_reject(s->link->out, d->serial, refusal.text);
    }
    return true;
}

const driver postgres_driver = {
    .name = "postgres",
    .paced = true,
    .load = libpq_load,
    .open = open_session,
    .close = close_session,
    .pump = pump,
    .acknowledge = acknowledge,
    .pass_over = pass_over,
    .retrying = retrying,
    .send = send_message,
};
