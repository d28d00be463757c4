// The link that every PostgreSQL connection has for itself. It moves the sends that wait there for
// this host into the local store, takes over those of dead hosts, and prunes our tables.
#include "adapters/postgres/holder.h"
#include "base/clock.h"
#include "message/whole_copy.h"
#include "postgres/libpq.h"
#include "postgres/sends.h"
#include "postgres/visit.h"

#define ADOPT_SQL "SELECT moonbean.adopt($1::text, $2::text[], $3::int8, $4::bool)"
#define SWEEP_SQL "SELECT moonbean.sweep($1::int8)"

#define BATCH 2048
#define MOST_WAITING 32768
#define MOST_WAITING_BYTES (64 << 20)
#define FULL_NS (50 * NS_PER_MS)

typedef struct {
    int64_t place;
    message *message;
} parcel;

typedef struct {
    adapter_link *link;
    holder *holder;
    pg_record_reader reader;
    ARRAY(parcel) waiting; // in order; those that outlast a pump are for full destinations
    size_t waiting_bytes;
    int64_t offer_ns; // when to offer those again, or 0
    int64_t adopt_ns, sweep_ns, settled_ns;
} relay;

static int64_t lease_ns(const relay *r) {
    return link_number(r->link, "lease") * NS_PER_MS;
}

static void *open_relay(adapter_link *l, fault *f) {
    holder *h = holder_open(l, pg_sends_local_queue(), f);
    if (!h)
        return NULL;
    relay *r = NEW(relay);
    *r = (relay){.link = l, .holder = h};
    // After an outage, the other hosts get the time to show that they live.
    r->sweep_ns = r->settled_ns = clock_monotonic_ns() + lease_ns(r);
    return r;
}

static void close_relay(void *self) {
    relay *r = self;
    holder_close(r->holder);
    for (size_t i = 0; i < r->waiting.count; i++)
        free(r->waiting.items[i].message);
    free(r->waiting.items);
    pg_record_reader_free(&r->reader);
    r->link->counters.in_flight = 0;
    free(r);
}

static void receive(relay *r, const pg_rows *rows, int row) {
    pg_record record = pg_record_read(&r->reader, bytes_of(pg_sends_local_queue()), rows, row);
    if (record.defect) {
        link_lose(r->link, 1, "a pending send cannot be read: %s", record.defect);
        holder_finish(r->holder, record.place);
        free(record.message);
        return;
    }
    ARRAY_PUSH(r->waiting, (parcel){record.place, record.message});
    r->waiting_bytes += record.message->size;
    r->link->counters.received++;
}

// The dedup id makes it harmless to store one again, after a crash before its row was deleted.
static bool submit(relay *r, parcel *parcels, size_t count, fault *f) {
    message **copies = memory_alloc(count * sizeof *copies);
    for (size_t i = 0; i < count; i++) {
        char id[MESSAGE_ID_SIZE];
        draft_begin_whole(&r->reader.draft, parcels[i].message, 0);
        draft_field(&r->reader.draft, FIELD_DEDUP_ID, message_id_text(parcels[i].message, id));
        copies[i] = draft_finish_whole(&r->reader.draft, message_body(parcels[i].message));
    }
    bool stored =
        broker_submit_and_wait(r->link->broker, &(submission){copies, .message_count = count}, f);
    free(copies);
    for (size_t i = 0; stored && i < count; i++) {
        holder_finish(r->holder, parcels[i].place);
        r->waiting_bytes -= parcels[i].message->size;
        free(parcels[i].message);
    }
    r->link->counters.forwarded += stored ? count : 0;
    return stored;
}

// Whether the refusal is of this destination alone.
static bool lacks_room(const fault *f) {
    return f->code == FAULT_FULL || f->code == FAULT_TOO_LARGE;
}

// A full destination keeps its own later messages back, and no others.
static bool submit_singly(relay *r, fault *f) {
    ARRAY(bytes) full = {0};
    size_t kept = 0;
    bool ok = true;
    for (size_t i = 0; i < r->waiting.count; i++) {
        parcel p = r->waiting.items[i];
        bytes destination = message_field(p.message, FIELD_DESTINATION);
        bool barred = !ok || r->link->stopping;
        for (size_t j = 0; j < full.count && !barred; j++)
            barred = bytes_equal(full.items[j], destination);
        if (!barred && submit(r, &p, 1, f))
            continue;
        if (!barred) {
            ok = lacks_room(f);
            ARRAY_PUSH(full, destination);
        }
        r->waiting.items[kept++] = p;
    }
    r->waiting.count = kept;
    free(full.items);
    return ok;
}

static bool offer(relay *r, bool news, fault *f) {
    if (!r->waiting.count || (!news && clock_monotonic_ns() < r->offer_ns))
        return true;
    if (!r->offer_ns && submit(r, r->waiting.items, r->waiting.count, f))
        r->waiting.count = 0;
    else if ((!r->offer_ns && !lacks_room(f)) || !submit_singly(r, f))
        return false;
    r->offer_ns = r->waiting.count ? clock_monotonic_ns() + FULL_NS : 0;
    r->link->counters.in_flight = r->waiting.count;
    return true;
}

// Runs a chore if it is due. One that says that there is more to do is due again at once.
static bool do_chore(relay *r, int64_t *due_ns, const char *sql, pg_values values, fault *f) {
    if (clock_monotonic_ns() < *due_ns)
        return true;
    pg_rows *rows = pg_visit(holder_server(r->holder), &r->link->stopping, sql, values, f);
    if (rows && pg_integer(rows, 0, 0))
        holder_stir(r->holder);
    else
        *due_ns = clock_monotonic_ns() + lease_ns(r) / 4;
    pg_rows_free(rows);
    return rows != NULL;
}

static bool pump(void *self, const demand *unused, int timeout_ms, fault *f) {
    (void)unused;
    relay *r = self;
    adapter_link *l = r->link;
    bool adopts = clock_monotonic_ns() >= r->settled_ns;
    if (!do_chore(r, &r->adopt_ns, ADOPT_SQL,
                  PG_VALUES(PG_TEXT(pg_sends_local_queue()), PG_TEXT(link_text(l, "listeners")),
                            PG_INTEGER(link_number(l, "lease")), PG_INTEGER(adopts)),
                  f) ||
        !do_chore(r, &r->sweep_ns, SWEEP_SQL, PG_VALUES(PG_INTEGER(link_number(l, "dedupWindow"))),
                  f))
        return false;
    bool full = r->waiting.count >= MOST_WAITING || r->waiting_bytes >= MOST_WAITING_BYTES;
    demand d = {.room = full ? 0 : BATCH, .window = BATCH, .set_aside = r->waiting.count};
    pg_rows *rows;
    if (!holder_pump(r->holder, &d, r->waiting.count ? FULL_NS / NS_PER_MS : timeout_ms, &rows, f))
        return false;
    for (int row = 0; rows && row < pg_row_count(rows); row++)
        receive(r, rows, row);
    pg_rows_free(rows);
    return offer(r, rows != NULL, f);
}

const driver postgres_relay_driver = {
    .name = "postgres",
    .load = libpq_load,
    .open = open_relay,
    .close = close_relay,
    .pump = pump,
};
