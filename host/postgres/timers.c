#include "postgres/timers.h"

#include "base/clock.h"
#include "base/hash_table.h"
#include "base/lock.h"
#include "base/log.h"
#include "base/memory.h"
#include "postgres/sends.h"
#include "postgres/steps.h"
#include "postgres/visit.h"

#include <assert.h>
#include <utlist.h>

#define TIMERS_AT_ONCE 2048
#define BYTES_AT_ONCE (4 << 20)

// Times are sent as what is left of them, so that the two machines' clocks need not agree.
#define SET_SQL                                                                                    \
    "SELECT moonbean.set_timers($1::bytea[], ARRAY(SELECT unnest($2::int8[]) - $3::int8),"         \
    " $4::int8[], $5::text[], $6::bytea[])"
#define CLAIM_SQL "SELECT moonbean.claim_timers($1::bytea[], $2::bytea[])"
#define LOOK_SQL "SELECT * FROM moonbean.find_withdrawn($1::bytea[])"
#define FIRE_SQL "SELECT * FROM moonbean.fire_timers($1::text, $2::int8, $3::int4, $4::int4)"
#define NEXT_SQL                                                                                   \
    "SELECT due - moonbean.now_ms() - $2::int8 FROM moonbean.next_timer($1::text) due"             \
    " WHERE due IS NOT NULL"

static_assert(offsetof(message, id) == 16 && offsetof(message, fields_present) == 12 &&
                  FIELD_LETTER_ID == 12,
              "moonbean.record_id and moonbean.is_letter read these");

static ranked_lock watches_lock = RANKED_LOCK(LOCK_LEAF);
static pg_timer_watch *watches;
static _Atomic int64_t fired_here;

void pg_timers_change(pg_timer_work *w, bytes key, const message *m, int64_t due_ms) {
    if (!w->changes++) {
        pg_array_start(&w->keys, PG_BYTEA);
        pg_array_start(&w->dues, PG_INT8);
        pg_array_start(&w->serials, PG_INT8);
        pg_array_start(&w->hosts, PG_TEXT_TYPE);
        pg_array_start(&w->messages, PG_BYTEA);
    }
    bool local = m && !message_has(m, FIELD_ROUTE);
    pg_array_add(&w->keys, key);
    ARRAY_PUSH(w->key_hashes, XXH3_64bits(key.ptr, key.len));
    pg_array_add_integer(&w->dues, due_ms);
    pg_array_add_integer(&w->serials, m ? (int64_t)m->id.serial : 0);
    pg_array_add(&w->hosts, bytes_of(local ? pg_sends_local_queue() : ""));
    pg_array_add(&w->messages, m ? (bytes){(const char *)m, m->size} : NO_BYTES);
    if (m && (!w->earliest_ms || due_ms < w->earliest_ms))
        w->earliest_ms = due_ms;
}

void pg_timers_claim(pg_timer_work *w, const message *m) {
    if (!w->claims++) {
        pg_array_start(&w->claimed_keys, PG_BYTEA);
        pg_array_start(&w->claimed_ids, PG_BYTEA);
    }
    pg_array_add(&w->claimed_keys, message_field(m, FIELD_TIMER_KEY));
    pg_array_add(&w->claimed_ids, pg_message_id(m));
}

bool pg_timers_changes(const pg_timer_work *w, bytes key) {
    uint64_t hash = XXH3_64bits(key.ptr, key.len);
    for (size_t i = 0; i < w->key_hashes.count; i++)
        if (w->key_hashes.items[i] == hash)
            return true;
    return false;
}

#define ARRAY_VALUE(array) PG_BYTES(buffer_bytes(&(array)))

void pg_timers_send(pg_timer_work *w, pg_connection *c) {
    if (w->claims)
        pg_send(c, CLAIM_SQL, PG_VALUES(ARRAY_VALUE(w->claimed_keys), ARRAY_VALUE(w->claimed_ids)));
    if (w->changes)
        pg_send(c, SET_SQL,
                PG_VALUES(ARRAY_VALUE(w->keys), ARRAY_VALUE(w->dues),
                          PG_INTEGER(clock_steady_ms() - clock_advanced_ms()),
                          ARRAY_VALUE(w->serials), ARRAY_VALUE(w->hosts),
                          ARRAY_VALUE(w->messages)));
}

bool pg_timers_due_by(pg_timer_watch *w, int64_t due_ms) {
    int64_t known_ms = w->due_ms;
    while (due_ms < known_ms && !atomic_compare_exchange_weak(&w->due_ms, &known_ms, due_ms))
        continue;
    return due_ms < known_ms;
}

void pg_timers_committed(const pg_timer_work *w, const pg_server *s) {
    if (!w->earliest_ms)
        return;
    lock_take(&watches_lock);
    for (pg_timer_watch *each = watches; each; each = each->next)
        if (each->server == s && pg_timers_due_by(each, w->earliest_ms))
            each->wake(each->user);
    lock_drop(&watches_lock);
}

void pg_timers_clear(pg_timer_work *w) {
    buffer *all[] = {&w->keys,     &w->dues,         &w->serials,    &w->hosts,
                     &w->messages, &w->claimed_keys, &w->claimed_ids};
    for (size_t i = 0; i < COUNT_OF(all); i++)
        buffer_free(all[i]);
    free(w->key_hashes.items);
    *w = (pg_timer_work){0};
}

bool pg_timers_look(pg_connection *c, const message *const *messages, size_t count, bool *withdrawn,
                    pg_error *e) {
    buffer ids = {0};
    pg_array_start(&ids, PG_BYTEA);
    for (size_t i = 0; i < count; i++)
        pg_array_add(&ids, pg_message_id(messages[i]));
    pg_rows *rows;
    pg_begin(c, PG_READ_ONLY);
    pg_ask(c, LOOK_SQL, PG_VALUES(ARRAY_VALUE(ids)), &rows);
    bool looked = pg_commit(c, e);
    memset(withdrawn, 0, count * sizeof *withdrawn);
    for (int row = 0; looked && row < pg_row_count(rows); row++)
        withdrawn[pg_integer(rows, row, 0)] = true;
    pg_rows_free(rows);
    buffer_free(&ids);
    return looked;
}

// Nothing there can claim or withdraw it, so its row need not be kept.
static bool leaves_for_another_system(const pg_server *s, const message *m) {
    bytes route = message_field(m, FIELD_ROUTE);
    return route.ptr && !bytes_equal(destination_name(route), bytes_of(pg_server_name(s)));
}

static void send_due(pg_connection *c, const pg_rows *rows) {
    ARRAY(message *) due = {0};
    pg_timer_work gone = {0};
    int64_t now_ms = clock_wall_ms(), skew_ms = clock_steady_ms() - now_ms;
    for (int row = 0; row < pg_row_count(rows); row++) {
        message *m = message_from_record(pg_bytes(rows, row, 1));
        if (!m) {
            log_error("a timer in %s is damaged, and is dropped", pg_server_name(c->server));
            continue;
        }
        message_restamp(m, now_ms - pg_integer(rows, row, 0), skew_ms);
        ARRAY_PUSH(due, m);
        if (leaves_for_another_system(c->server, m))
            pg_timers_claim(&gone, m);
    }
    pg_timers_send(&gone, c);
    pg_timers_clear(&gone);
    pg_sends_store(c, due.items, due.count);
    while (due.count)
        free(due.items[--due.count]);
    free(due.items);
}

bool pg_timers_fire(pg_server *s, const atomic_bool *stop, pg_firing *out, fault *f) {
    pg_error e;
    pg_connection *c = pg_visit_begin(s, stop, &e);
    if (!c)
        return pg_error_fault(&e, f);
    pg_value host = PG_TEXT(pg_sends_local_queue()), ahead = PG_INTEGER(clock_advanced_ms());
    pg_rows *next = NULL;
    pg_rows *due =
        pg_query(c, FIRE_SQL,
                 PG_VALUES(host, ahead, PG_INTEGER(TIMERS_AT_ONCE), PG_INTEGER(BYTES_AT_ONCE)), &e);
    if (due) {
        send_due(c, due);
        pg_ask(c, NEXT_SQL, PG_VALUES(host, ahead), &next);
    }
    bool fired = due && pg_commit(c, &e);
    pg_release(c);
    if (fired) {
        *out =
            (pg_firing){pg_row_count(due), pg_row_count(next) ? pg_integer(next, 0, 0) : INT64_MAX};
        fired_here += out->fired;
    }
    if (due && pg_row_count(due))
        pg_sends_committed(s);
    pg_rows_free(due);
    pg_rows_free(next);
    return fired || pg_error_fault(&e, f);
}

void pg_timers_watch(pg_timer_watch *w) {
    lock_take(&watches_lock);
    LL_PREPEND(watches, w);
    lock_drop(&watches_lock);
}

void pg_timers_unwatch(pg_timer_watch *w) {
    lock_take(&watches_lock);
    LL_DELETE(watches, w);
    lock_drop(&watches_lock);
}

pg_flow_counts pg_timers_read_counts(void) {
    pg_flow_counts all = {.fired = fired_here, .steps_stored = pg_steps_stored()};
    lock_take(&watches_lock);
    for (const pg_timer_watch *w = watches; w; w = w->next) {
        all.waiting += w->waiting;
        all.steps_kept += w->steps_kept;
    }
    lock_drop(&watches_lock);
    return all;
}
