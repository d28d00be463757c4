#include "transaction/postgres/upkeep.h"

#include "base/clock.h"
#include "base/log.h"
#include "broker/work.h"
#include "postgres/inbox.h"

#define PERIOD_NS (1000 * NS_PER_MS)
#define MOST_ADDED_ROWS 16384
#define SPARE_ROWS 1000
#define FINISH_PATIENCE_MS 2000

#define PRUNE_ONCE_SQL                                                                             \
    "DELETE FROM moonbean.once WHERE ctid = ANY (ARRAY(SELECT ctid FROM moonbean.once"             \
    " WHERE expires_at <= now() + $1 * interval '1 ms' ORDER BY expires_at LIMIT $2"               \
    " FOR UPDATE SKIP LOCKED))"

static bool prune(data_source *source, pg_connection *c, pg_error *e) {
    int64_t inbox_rows = atomic_exchange(&source->inbox_rows, 0);
    int64_t expiring_keys = atomic_exchange(&source->expiring_keys, 0);
    source->ledger_keys = 0;
    if (!ledger_prune(source->ledger, source->broker, c, e))
        return false;
    if (!inbox_rows && !expiring_keys)
        return true;
    pg_begin(c, PG_READ_COMMITTED);
    if (inbox_rows)
        pg_inbox_prune(c, source->listener, work_dedup_window_ms(source->broker),
                       2 * inbox_rows + SPARE_ROWS);
    if (expiring_keys)
        pg_send(
            c, PRUNE_ONCE_SQL,
            PG_VALUES(PG_INTEGER(clock_advanced_ms()), PG_INTEGER(2 * expiring_keys + SPARE_ROWS)));
    return pg_commit(c, e);
}

void upkeep_if_due(data_source *source) {
    int64_t last_ns = source->upkeep_ns, now_ns = clock_monotonic_ns();
    int64_t added = source->inbox_rows + source->ledger_keys + source->expiring_keys;
    if (!added || (added < MOST_ADDED_ROWS && now_ns - last_ns < PERIOD_NS) ||
        !atomic_compare_exchange_strong(&source->upkeep_ns, &last_ns, now_ns))
        return;
    pg_error e;
    pg_connection *c = outer_connect(source, &e);
    if (c && !prune(source, c, &e) && e.kind != PG_LOST && e.kind != PG_CONFLICT)
        log_warn("cannot prune the schema moonbean in %s: %s",
                 pg_server_name(source->options.server), e.text);
    pg_release(c);
}

void upkeep_finish(data_source *source) {
    broker_commit(source->broker);
    if (ledger_in_doubt(source->ledger) || !ledger_has_spent_entries(source->ledger))
        return;
    pg_error e;
    pg_connection *c = pg_take(source->options.server, PG_FOR_READING, NULL, &e);
    if (!c)
        return;
    c->patience_ms = FINISH_PATIENCE_MS;
    ledger_prune(source->ledger, source->broker, c, &e);
    pg_release(c);
}
