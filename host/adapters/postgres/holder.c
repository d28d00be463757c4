#include "adapters/postgres/holder.h"

#include "base/clock.h"
#include "postgres/lookout.h"
#include "postgres/visit.h"

#include <endian.h>

#define ATTACH_SQL                                                                                 \
    "SELECT moonbean.attach($1::int8, $2::text, $3::text, $4::text, $5::text, $6::bool, $7::int8," \
    " $8::text, $9::bool)"
#define EXCHANGE_SQL                                                                               \
    "SELECT taken, cardinality(taken), due_in FROM moonbean.exchange($1::int8, $2::text,"          \
    " $3::int8[], $4::int8[], $5::int8[], $6::int4[], $7::int4)"
// OFFSET keeps it a probe of the index for each place.
#define READ_SQL                                                                                   \
    "SELECT " PG_RECORD_COLUMNS " FROM unnest($2::int8[]) AS wanted (at), LATERAL"                 \
    " (SELECT * FROM moonbean.messages WHERE queue = $1 AND place = at OFFSET 0) m"
#define DETACH_SQL "SELECT moonbean.detach($1::int8, $2::text, $3::bool)"

// In the binary form of an array, each element follows its length, and the first follows this.
#define ARRAY_HEAD_BYTES 20
#define HEARTBEAT_NS (1000 * NS_PER_MS)
// How long a report waits for company while other messages are being handled.
#define REPORT_NS (50 * NS_PER_MS)
// After a search that found nothing, it rests this many times as long before the next. A search is
// slow only when it passes a long backlog of groups that are held elsewhere.
#define REST_FACTOR 8

enum { TAKEN, TAKEN_COUNT, DUE_IN };

// What is still to be reported, as array parameters.
typedef struct {
    buffer finished, unwanted, retried, attempts;
    size_t count, ended;
    int64_t since_ns;
} report;

struct holder {
    adapter_link *link;
    const char *queue;
    int64_t id;
    pg_watch watch;
    pg_rows *inherited; // what an earlier session held, until it has been read
    bool resumed, broken;
    report report;
    size_t held; // at least
    bool more;   // the last exchange may have left messages behind
    int64_t heartbeat_ns, exchanged_ns, rest_until_ns, due_ns;
};

static void clear_report(report *r) {
    pg_array_start(&r->finished, PG_INT8);
    pg_array_start(&r->unwanted, PG_INT8);
    pg_array_start(&r->retried, PG_INT8);
    pg_array_start(&r->attempts, PG_INT4);
    r->count = r->ended = 0;
}

static pg_rows *ask(holder *h, const char *sql, pg_values values, fault *f) {
    pg_rows *rows = pg_visit(h->watch.server, &h->link->stopping, sql, values, f);
    h->broken |= !rows;
    return rows;
}

static void wake(void *link) {
    link_wake(link);
}

holder *holder_open(adapter_link *l, const char *queue, fault *f) {
    holder *h = NEW(holder);
    int64_t lease_ms = link_number(l, "lease");
    h->link = l;
    h->queue = queue;
    h->id = strtoll(link_text(l, "holder"), NULL, 10);
    h->watch = (pg_watch){pg_server_named(l->options.connection), queue,
                          link_text(l, "unhurried") ? 0 : h->id, wake, .user = l};
    h->heartbeat_ns =
        lease_ms * NS_PER_MS / 4 < HEARTBEAT_NS ? lease_ms * NS_PER_MS / 4 : HEARTBEAT_NS;
    h->inherited =
        ask(h, ATTACH_SQL,
            PG_VALUES(PG_INTEGER(h->id), PG_TEXT(queue), PG_TEXT(link_text(l, "host")),
                      PG_TEXT(l->in ? l->options.listener : ""), PG_TEXT(l->options.selector),
                      PG_INTEGER(link_text(l, "strict") != NULL), PG_INTEGER(lease_ms),
                      PG_TEXT(link_text(l, "topic")), PG_INTEGER(!link_text(l, "transient"))),
            f);
    if (!h->inherited || !pg_lookout_add(&h->watch, f)) {
        pg_rows_free(h->inherited);
        free(h);
        return NULL;
    }
    h->resumed = pg_bytes(h->inherited, 0, 0).ptr != NULL;
    clear_report(&h->report);
    return h;
}

pg_server *holder_server(const holder *h) {
    return h->watch.server;
}

bool holder_resumed(const holder *h) {
    return h->resumed;
}

static void note(holder *h, buffer *places, int64_t place) {
    if (h->report.count++ == 0)
        h->report.since_ns = clock_monotonic_ns();
    pg_array_add_integer(places, place);
}

void holder_finish(holder *h, int64_t place) {
    note(h, &h->report.finished, place);
    h->report.ended++;
}

void holder_pass_over(holder *h, int64_t place) {
    note(h, &h->report.unwanted, place);
    h->report.ended++;
}

void holder_retrying(holder *h, int64_t place, unsigned attempts) {
    note(h, &h->report.retried, place);
    pg_array_add_integer(&h->report.attempts, attempts < INT32_MAX ? attempts : INT32_MAX);
}

void holder_stir(holder *h) {
    h->more = true;
}

static pg_rows *send_report(holder *h, size_t wanted, fault *f) {
    report *r = &h->report;
    pg_rows *answer =
        ask(h, EXCHANGE_SQL,
            PG_VALUES(PG_INTEGER(h->id), PG_TEXT(h->queue), PG_BYTES(buffer_bytes(&r->finished)),
                      PG_BYTES(buffer_bytes(&r->unwanted)), PG_BYTES(buffer_bytes(&r->retried)),
                      PG_BYTES(buffer_bytes(&r->attempts)), PG_INTEGER((int64_t)wanted)),
            f);
    h->held -= r->ended < h->held ? r->ended : h->held;
    clear_report(r);
    return answer;
}

// A row that has gone was withdrawn, or finished by a transaction that no session has reported.
static void count_held(holder *h, bytes places, const pg_rows *rows) {
    int row = 0;
    for (size_t at = ARRAY_HEAD_BYTES; at < places.len; at += sizeof(uint32_t) + sizeof(uint64_t)) {
        uint64_t wire;
        memcpy(&wire, places.ptr + at + sizeof(uint32_t), sizeof wire);
        int64_t place = (int64_t)be64toh(wire);
        h->held++;
        if (row < pg_row_count(rows) && pg_integer(rows, row, 0) == place)
            row++;
        else
            holder_finish(h, place);
    }
}

// The bodies come after the exchange has committed, so that a host that stalls as it reads them
// does not hold the queue's lock.
static bool read_places(holder *h, bytes places, pg_rows **rows, fault *f) {
    pg_error e;
    pg_connection *c = pg_visit_begin(h->watch.server, &h->link->stopping, &e);
    if (c) {
        pg_send(c, "SET LOCAL enable_seqscan = off", PG_NO_VALUES);
        pg_ask(c, READ_SQL, PG_VALUES(PG_TEXT(h->queue), PG_BYTES(places)), rows);
    }
    if (c && pg_visit_end(c, &e)) {
        count_held(h, places, *rows);
        return true;
    }
    pg_rows_free(*rows);
    *rows = NULL;
    h->broken = true;
    return pg_error_fault(&e, f);
}

static bool exchange(holder *h, size_t wanted, pg_rows **rows, fault *f) {
    int64_t start_ns = clock_monotonic_ns();
    if (wanted)
        h->watch.stirred = false;
    pg_rows *answer = send_report(h, wanted, f);
    if (!answer)
        return false;
    bytes places = pg_bytes(answer, 0, TAKEN);
    size_t taken = (size_t)pg_integer(answer, 0, TAKEN_COUNT);
    int64_t due_in_ms = pg_integer(answer, 0, DUE_IN);
    h->exchanged_ns = clock_monotonic_ns();
    h->more = taken == wanted;
    h->rest_until_ns =
        h->exchanged_ns + (taken || !wanted ? 0 : REST_FACTOR * (h->exchanged_ns - start_ns));
    h->due_ns = pg_bytes(answer, 0, DUE_IN).ptr && due_in_ms < INT32_MAX
                    ? h->exchanged_ns + (due_in_ms > 0 ? due_in_ms : 1) * NS_PER_MS
                    : INT64_MAX;
    bool ok =
        places.ptr
            ? !taken || read_places(h, places, rows, f)
            : fault_set(f, FAULT_UNAVAILABLE,
                        "the lease on %s ran out, and its messages went to another host", h->queue);
    h->broken |= !ok;
    pg_rows_free(answer);
    return ok;
}

static int64_t earlier(int64_t a_ns, int64_t b_ns) {
    return a_ns < b_ns ? a_ns : b_ns;
}

static int64_t next_exchange_ns(const holder *h, const demand *d) {
    int64_t at_ns = h->exchanged_ns + h->heartbeat_ns;
    const report *r = &h->report;
    size_t resting = r->ended + d->set_aside, active = h->held > resting ? h->held - resting : 0;
    if (r->count)
        at_ns = earlier(at_ns, active ? r->since_ns + REPORT_NS : 0);
    if (d->room && 2 * active <= d->window) {
        int64_t wanted_ns = h->more || h->watch.stirred ? 0 : h->due_ns;
        at_ns = earlier(at_ns, wanted_ns > h->rest_until_ns ? wanted_ns : h->rest_until_ns);
    }
    return at_ns;
}

bool holder_pump(holder *h, const demand *d, int timeout_ms, pg_rows **rows, fault *f) {
    *rows = NULL;
    if (h->inherited) {
        bool read = !h->resumed || read_places(h, pg_bytes(h->inherited, 0, 0), rows, f);
        pg_rows_free(h->inherited);
        h->inherited = NULL;
        return read;
    }
    int64_t wait_ns = next_exchange_ns(h, d) - clock_monotonic_ns();
    if (wait_ns <= 0)
        return exchange(h, d->room, rows, f);
    link_wait(h->link, -1, (int)earlier(timeout_ms, (wait_ns + NS_PER_MS - 1) / NS_PER_MS));
    return true;
}

void holder_close(holder *h) {
    fault ignored;
    pg_lookout_remove(&h->watch);
    if (!h->broken && h->report.count)
        pg_rows_free(send_report(h, 0, &ignored));
    if (!h->broken)
        pg_rows_free(
            ask(h, DETACH_SQL,
                PG_VALUES(PG_INTEGER(h->id), PG_TEXT(h->queue), PG_INTEGER(h->link->stopping)),
                &ignored));
    pg_rows_free(h->inherited);
    buffer_free(&h->report.finished);
    buffer_free(&h->report.unwanted);
    buffer_free(&h->report.retried);
    buffer_free(&h->report.attempts);
    free(h);
}
