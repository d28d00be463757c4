#include "shared/shared_walk.h"

#include "message/dead_letter.h"
#include "postgres/inbox.h"
#include "postgres/record.h"
#include "postgres/steps.h"
#include "postgres/visit.h"

#include <stdio.h>

#define PAGE_SQL                                                                                   \
    "SELECT " PG_RECORD_COLUMNS ", held, retrying, pg_sequence_last_value('moonbean.serials')"     \
    " FROM moonbean.page($1::text, $2::int8, $3::int4) AS page (at, held, retrying),"              \
    " LATERAL (SELECT * FROM moonbean.messages WHERE queue = $1 AND place = at OFFSET 0) m"
#define REMOVE_SQL "SELECT * FROM moonbean.remove($1::text, $2::int8[])"

#define PAGE_ROWS 2048
#define LANE_SHIFT 56
#define SERIAL_MASK ((INT64_C(1) << LANE_SHIFT) - 1)
#define DELAYED_LANE 10

enum { HELD = PG_RECORD_COLUMN_COUNT, RETRYING, LAST_SERIAL };

// A message to remove.
typedef struct {
    int64_t place;
    message *message;
    message *revived; // for a retry
} choice;

typedef struct {
    walk *walk;
    pg_server *server;
    pg_record_reader reader;
    ARRAY(choice) choices;
} step;

static message_state state_of(const pg_rows *rows, int row, int64_t place) {
    if (pg_integer(rows, row, HELD))
        return pg_integer(rows, row, RETRYING) ? STATE_RETRYING : STATE_IN_FLIGHT;
    return place >> LANE_SHIFT == DELAYED_LANE ? STATE_DELAYED : STATE_WAITING;
}

// Takes the record's message, and says whether it counts.
static bool act(step *s, pg_record r, message_state state) {
    walk *w = s->walk;
    bool counts = walk_wants(w, r.message, r.attempts);
    choice chosen = {.place = r.place, .message = r.message};
    if (counts && w->action == WALK_BROWSE)
        w->visit(w->user, r.message, r.attempts, state);
    else if (state == STATE_IN_FLIGHT || state == STATE_RETRYING)
        counts = false;
    if (counts && w->action == WALK_RETRY) {
        if (bytes_start_with(message_field(r.message, FIELD_ORIGIN), BYTES(INBOUND_PREFIX)))
            chosen.revived = dead_letter_revive(&s->reader.draft, r.message);
        counts = chosen.revived != NULL;
    }
    if (counts && w->action != WALK_BROWSE && !w->dry) {
        ARRAY_PUSH(s->choices, chosen);
    } else {
        free(chosen.message);
        free(chosen.revived);
    }
    return counts;
}

static void read_page(step *s, const pg_rows *rows) {
    walk *w = s->walk;
    w->finished = pg_row_count(rows) == 0;
    for (int row = 0; row < pg_row_count(rows) && w->matched < w->limit; row++) {
        if (!w->last_position)
            w->last_position = pg_integer(rows, row, LAST_SERIAL);
        pg_record r = pg_record_read(&s->reader, w->queue, rows, row);
        if ((r.place & SERIAL_MASK) > w->last_position) {
            w->next_place = (r.place | SERIAL_MASK) + 1;
            free(r.message);
        } else {
            w->next_place = r.place + 1;
            w->matched += act(s, r, state_of(rows, row, r.place));
        }
    }
}

// A listener's retries wait in a queue of the same name as its own. A relay, which is named
// FROM>TO, has the queue of the sends for TO.
static void add_retry(pg_batch *batch, const message *revived) {
    bytes origin = message_field(revived, FIELD_ROUTE);
    const char *arrow = memchr(origin.ptr, RELAY_ARROW, origin.len);
    char pending[DESTINATION_SIZE];
    if (arrow) {
        bytes to = bytes_after(origin, (size_t)(arrow - origin.ptr) + 1);
        snprintf(pending, sizeof pending, PENDING_PREFIX "%.*s", (int)to.len, to.ptr);
    }
    pg_batch_add(batch, arrow ? bytes_of(pending) : origin, revived, NO_BYTES);
}

static void forget_steps(pg_connection *c, const message *letter) {
    bytes origin = message_field(letter, FIELD_ORIGIN);
    if (bytes_start_with(origin, BYTES(INBOUND_PREFIX)))
        pg_steps_forget(c, pg_inbox_listener(destination_name(origin)), &letter, 1);
}

// Another host may have taken or removed some of them since they were read.
static bool change(step *s, pg_error *e) {
    pg_connection *c = pg_visit_begin(s->server, NULL, e);
    if (!c)
        return false;
    buffer places = {0};
    pg_array_start(&places, PG_INT8);
    for (size_t i = 0; i < s->choices.count; i++)
        pg_array_add_integer(&places, s->choices.items[i].place);
    pg_rows *removed = pg_query(
        c, REMOVE_SQL, PG_VALUES(PG_BYTES(s->walk->queue), PG_BYTES(buffer_bytes(&places))), e);
    buffer_free(&places);
    if (!removed) {
        pg_release(c);
        return false;
    }
    pg_batch retries = {0};
    const choice *chosen = s->choices.items;
    for (int row = 0; row < pg_row_count(removed); row++) {
        while (chosen->place != pg_integer(removed, row, 0))
            chosen++;
        if (chosen->revived)
            add_retry(&retries, chosen->revived);
        else
            forget_steps(c, chosen->message);
    }
    s->walk->matched = (size_t)pg_row_count(removed);
    pg_rows_free(removed);
    pg_batch_send(&retries, c);
    return pg_visit_end(c, e);
}

bool shared_walk_step(const char *connection, walk *w, fault *f) {
    if (w->action != WALK_BROWSE && w->action != WALK_REMOVE && w->action != WALK_RETRY)
        return fault_set(f, FAULT_INVALID, "a queue in PostgreSQL cannot do that");
    step s = {w, .server = pg_server_named(connection)};
    bool all_count = !w->selector && !w->ids && w->action == WALK_BROWSE;
    size_t most = all_count && w->limit < PAGE_ROWS ? w->limit : PAGE_ROWS;
    pg_rows *rows = pg_visit(
        s.server, NULL, PAGE_SQL,
        PG_VALUES(PG_BYTES(w->queue), PG_INTEGER(w->next_place), PG_INTEGER((int64_t)most)), f);
    if (!rows)
        return false;
    w->matched = 0;
    read_page(&s, rows);
    pg_rows_free(rows);
    pg_error e;
    bool ok = !s.choices.count || change(&s, &e) || pg_error_fault(&e, f);
    for (size_t i = 0; i < s.choices.count; i++) {
        free(s.choices.items[i].message);
        free(s.choices.items[i].revived);
    }
    free(s.choices.items);
    pg_record_reader_free(&s.reader);
    return ok;
}
