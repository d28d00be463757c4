// The link that every PostgreSQL connection has for itself. It moves the sends that wait there for
// this host into the local store, takes over those of dead hosts, and prunes our tables.
#include "adapters/postgres/handover.h"
#include "adapters/postgres/holder.h"
#include "adapters/postgres/timekeeper.h"
#include "base/clock.h"
#include "broker/walk.h"
#include "postgres/libpq.h"
#include "postgres/sends.h"
#include "postgres/visit.h"

#define ADOPT_SQL "SELECT moonbean.adopt($1::text, $2::text[], $3::int8, $4::bool)"
#define SWEEP_SQL "SELECT moonbean.sweep($1::int8)"

#define BATCH 2048
#define MOST_WAITING 32768
#define MOST_WAITING_BYTES (64 << 20)
#define FULL_NS (20 * NS_PER_MS)

typedef struct {
    int64_t place;
    char id[16];
    message *message;
    bool chosen;
} parcel;

typedef struct {
    adapter_link *link;
    holder *holder;
    timekeeper *timekeeper;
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
    holder *h = handover_resume(l, f) ? holder_open(l, pg_sends_local_queue(), f) : NULL;
    if (!h)
        return NULL;
    relay *r = NEW(relay);
    *r = (relay){.link = l, .holder = h, .timekeeper = timekeeper_open(l, holder_server(h))};
    // After an outage, the other hosts get the time to show that they live.
    r->sweep_ns = r->settled_ns = clock_monotonic_ns() + lease_ns(r);
    return r;
}

static void close_relay(void *self) {
    relay *r = self;
    timekeeper_close(r->timekeeper);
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
    parcel p = {record.place, .message = record.message};
    memcpy(p.id, record.id.ptr, sizeof p.id);
    ARRAY_PUSH(r->waiting, p);
    r->waiting_bytes += record.message->size;
    r->link->counters.received++;
}

static bytes destination_of(const parcel *p) {
    return message_field(p->message, FIELD_DESTINATION);
}

static int by_destination(const void *left, const void *right) {
    const parcel *a = *(parcel *const *)left, *b = *(parcel *const *)right;
    bytes first = destination_of(a), second = destination_of(b);
    int order = walk_compare_ids(&first, &second);
    return order ? order : (a > b) - (a < b);
}

// Chooses some of the first, and at least half as many as there is room for.
static void choose_first(relay *r, parcel **parcels, size_t count, message **scratch) {
    size_t chosen = 0;
    for (size_t tried = 1; chosen < count; tried = 2 * tried < count ? 2 * tried : count) {
        for (size_t i = chosen; i < tried; i++)
            scratch[i] = parcels[i]->message;
        if (!broker_admits(r->link->broker, scratch, tried))
            return;
        while (chosen < tried)
            parcels[chosen++]->chosen = true;
    }
}

// A full destination keeps its own later messages back, and no others.
static void choose(relay *r) {
    size_t count = r->waiting.count;
    message **messages = memory_alloc(count * sizeof(message *));
    parcel **sorted = memory_alloc(count * sizeof(parcel *));
    for (size_t i = 0; i < count; i++)
        messages[i] = (sorted[i] = &r->waiting.items[i])->message;
    bool all = !r->offer_ns && broker_admits(r->link->broker, messages, count);
    for (size_t i = 0; i < count; i++)
        sorted[i]->chosen = all;
    if (!all)
        qsort(sorted, count, sizeof(parcel *), by_destination);
    for (size_t first = 0, end = 0; !all && first < count; first = end) {
        while (end < count &&
               bytes_equal(destination_of(sorted[first]), destination_of(sorted[end])))
            end++;
        choose_first(r, sorted + first, end - first, messages);
    }
    free(sorted);
    free(messages);
}

// After a failure, the next session reads again whatever this host still holds.
static bool offer(relay *r, bool news, fault *f) {
    if (!r->waiting.count || (!news && clock_monotonic_ns() < r->offer_ns))
        return true;
    choose(r);
    buffer copy = {0};
    for (const parcel *p = r->waiting.items; p < r->waiting.items + r->waiting.count; p++)
        if (p->chosen)
            handover_add(&copy, p->place, (bytes){p->id, sizeof p->id}, p->message);
    bool moved = copy.len > 0, ok = !moved || handover_make(r->link, &copy, f);
    buffer_free(&copy);
    size_t kept = 0;
    for (size_t i = 0; i < r->waiting.count; i++) {
        parcel p = r->waiting.items[i];
        if (ok && p.chosen) {
            holder_finish(r->holder, p.place);
            r->waiting_bytes -= p.message->size;
            free(p.message);
        } else {
            r->waiting.items[kept++] = p;
        }
    }
    r->link->counters.in_flight = r->waiting.count = kept;
    r->offer_ns = kept ? clock_monotonic_ns() + (moved ? 0 : FULL_NS) : 0;
    return ok;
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
    if (!timekeeper_tend(r->timekeeper, &timeout_ms, f))
        return false;
    bool full = r->waiting.count >= MOST_WAITING || r->waiting_bytes >= MOST_WAITING_BYTES;
    demand d = {.room = full ? 0 : BATCH, .window = BATCH, .set_aside = r->waiting.count};
    pg_rows *rows;
    if (r->waiting.count)
        timeout_ms = clock_monotonic_ns() < r->offer_ns ? FULL_NS / NS_PER_MS : 0;
    if (!holder_pump(r->holder, &d, timeout_ms, &rows, f))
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
