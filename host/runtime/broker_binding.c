// moonbean.native.broker
#include "base/clock.h"
#include "base/json_scan.h"
#include "broker/broker.h"
#include "broker/status.h"
#include "broker/walk.h"
#include "message/draft.h"
#include "message/header.h"
#include "postgres/timers.h"
#include "runtime/message_value.h"
#include "runtime/runtime.h"
#include "shared/shared_walk.h"

#include <inttypes.h>
#include <stdio.h>

#define DEFAULT_DEDUP_WINDOW_MS (24.0 * 60 * 60 * 1000)
#define DEFAULT_DISK_RESERVE_BYTES (64.0 * 1024 * 1024)

// A copy of a browsed message, with its body cut short.
typedef struct {
    message *message;
    size_t body_bytes;
    unsigned attempts;
    message_state state;
} sighting;

// What a call holds outside Lua's heap. It is a userdata, so that an error cannot leak it.
typedef struct {
    draft draft;
    ARRAY(message *) messages;
    ARRAY(keyed_value) values;
    ARRAY(destination_policy) policies;
    ARRAY(bytes) ids;
    ARRAY(sighting) sightings;
    size_t body_limit;
    selector *selector;
    broker_status status;
    char *text;
} holdings;

static void empty_holdings(holdings *h) {
    for (size_t i = 0; i < h->messages.count; i++)
        free(h->messages.items[i]);
    for (size_t i = 0; i < h->sightings.count; i++)
        free(h->sightings.items[i].message);
    void *blocks[] = {h->messages.items, h->values.items,    h->policies.items,
                      h->ids.items,      h->sightings.items, h->text};
    for (size_t i = 0; i < COUNT_OF(blocks); i++)
        free(blocks[i]);
    draft_free(&h->draft);
    selector_free(h->selector);
    status_free(&h->status);
    *h = (holdings){0};
}

static int collect_holdings(lua_State *L) {
    empty_holdings(lua_touserdata(L, 1));
    return 0;
}

static holdings *push_holdings(lua_State *L) {
    holdings *h = lua_newuserdata(L, sizeof *h);
    *h = (holdings){0};
    if (luaL_newmetatable(L, "moonbean.broker.holdings")) {
        lua_pushcfunction(L, collect_holdings);
        lua_setfield(L, -2, "__gc");
    }
    lua_setmetatable(L, -2);
    return h;
}

static int open_broker(lua_State *L) {
    luaL_checktype(L, 1, LUA_TTABLE);
    broker_options options = {
        runtime_field_string(L, 1, "path", ""),
        (int64_t)runtime_field_number(L, 1, "dedupWindowMs", DEFAULT_DEDUP_WINDOW_MS),
        (uint64_t)runtime_field_number(L, 1, "diskReserveBytes", DEFAULT_DISK_RESERVE_BYTES),
        json_scan_ahead};
    fault f;
    broker *b = broker_open(&options, &f);
    if (!b)
        return runtime_push_fault(L, &f);
    lua_pushlightuserdata(L, b);
    return 1;
}

static int close_broker(lua_State *L) {
    broker_close(runtime_check_handle(L, 1));
    return 0;
}

static int declare(lua_State *L) {
    broker *b = runtime_check_handle(L, 1);
    luaL_checktype(L, 2, LUA_TTABLE);
    holdings *h = push_holdings(L);
    for (int i = 1; i <= (int)lua_objlen(L, 2); i++) {
        lua_rawgeti(L, 2, i);
        destination_policy policy = {runtime_field_string(L, -1, "destination", ""),
                                     (uint64_t)runtime_field_number(L, -1, "maxDepth", 0),
                                     runtime_field_string(L, -1, "expiryQueue", NULL)};
        ARRAY_PUSH(h->policies, policy);
        lua_pop(L, 1);
    }
    broker_declare(b, h->policies.items, h->policies.count);
    return 0;
}

static int destination(lua_State *L) {
    char scratch[DESTINATION_SIZE];
    bytes canonical;
    fault f;
    if (!destination_parse(runtime_check_bytes(L, 1), lua_toboolean(L, 2), scratch, &canonical, &f))
        return runtime_push_fault(L, &f);
    runtime_push_bytes(L, canonical);
    return 1;
}

// A table's key or value, which must be a string already: converting it would upset lua_next.
static bytes string_at(lua_State *L, int index) {
    if (lua_type(L, index) != LUA_TSTRING)
        luaL_error(L, "expected a string, got %s", luaL_typename(L, index));
    return runtime_check_bytes(L, index);
}

// From the table on top of the stack, which it pops.
static message *read_message(lua_State *L, draft *d, fault *f) {
    int top = lua_gettop(L);
    bool sound = true;
    draft_begin(d);
    lua_getfield(L, top, "body");
    lua_getfield(L, top, "headers");
    luaL_checktype(L, top + 2, LUA_TTABLE);
    for (lua_pushnil(L); sound && lua_next(L, top + 2); lua_pop(L, 1))
        sound = draft_header(d, string_at(L, -2), string_at(L, -1), f);
    message *m = sound ? draft_finish(d, string_at(L, top + 1), f) : NULL;
    lua_settop(L, top - 1);
    return m;
}

static int commit(lua_State *L) {
    broker *b = runtime_check_handle(L, 1);
    luaL_checktype(L, 2, LUA_TTABLE);
    lua_settop(L, 3);
    holdings *h = push_holdings(L);
    fault f;
    for (int i = 1; i <= (int)lua_objlen(L, 2); i++) {
        lua_rawgeti(L, 2, i);
        message *m = read_message(L, &h->draft, &f);
        if (!m)
            return runtime_push_fault(L, &f);
        ARRAY_PUSH(h->messages, m);
    }
    for (lua_pushnil(L); lua_istable(L, 3) && lua_next(L, 3); lua_pop(L, 1)) {
        keyed_value entry = {string_at(L, -2), lua_toboolean(L, -1) ? string_at(L, -1) : NO_BYTES};
        ARRAY_PUSH(h->values, entry);
    }
    submission s = {.messages = h->messages.items,
                    .message_count = h->messages.count,
                    .values = h->values.items,
                    .value_count = h->values.count};
    h->messages.count = 0;
    if (!broker_submit_and_wait(b, &s, &f))
        return runtime_push_fault(L, &f);
    lua_pushboolean(L, true);
    return 1;
}

static int read_value(lua_State *L) {
    broker *b = runtime_check_handle(L, 1);
    bytes key = runtime_check_bytes(L, 2);
    holdings *h = push_holdings(L);
    size_t size;
    fault f;
    if (!broker_read_value(b, key, &h->text, &size, &f))
        return luaL_error(L, "%s", f.text);
    runtime_push_bytes(L, (bytes){h->text, size});
    return 1;
}

static void push_queue(lua_State *L, const queue_status *q, int64_t now_ms) {
    static const char *const kinds[] = {"queue",        "topic",   "temporary",
                                        "subscription", "inbound", "outbound"};
    const struct {
        const char *key;
        int64_t number;
    } numbers[] = {
        {"depth", q->counts.depth},
        {"inFlight", q->in_flight},
        {"delayed", q->counts.delayed},
        {"retrying", q->counts.retrying},
        {"unmatched", q->unmatched},
        {"expired", q->counts.expired},
        {"unwanted", q->counts.unwanted},
        {"damaged", q->counts.damaged},
        {"enqueued", (int64_t)q->enqueued},
        {"failed", (int64_t)q->failed},
        {"acknowledged", (int64_t)q->acknowledged},
        {"duplicates", (int64_t)q->duplicates},
        {"deadLettered", (int64_t)q->dead_lettered},
    };
    lua_createtable(L, 0, 20);
    for (size_t i = 0; i < COUNT_OF(numbers); i++)
        runtime_set_number(L, numbers[i].key, (double)numbers[i].number);
    runtime_set_bytes(L, "name", bytes_of(q->name));
    runtime_set_bytes(L, "kind", bytes_of(kinds[q->kind]));
    runtime_set_bytes(L, "lastError", bytes_of(q->last_error));
    runtime_set_bytes(L, "waitingForRoomIn", bytes_of(q->awaited_room));
    if (q->oldest_ms)
        runtime_set_number(L, "oldestAgeMs",
                           (double)(now_ms > q->oldest_ms ? now_ms - q->oldest_ms : 0));
    if (q->max_depth)
        runtime_set_number(L, "maxDepth", (double)q->max_depth);
    if (q->kind == DESTINATION_SUBSCRIPTION) {
        runtime_set_bytes(L, "topic", bytes_of(q->topic));
        runtime_set_bytes(L, "selector", bytes_of(q->selector));
        runtime_set_boolean(L, "durable", q->durable);
        runtime_set_boolean(L, "orphan", q->consumers.count == 0);
    }
    lua_newtable(L);
    for (size_t i = 0; i < q->consumers.count; i++) {
        lua_pushstring(L, q->consumers.items[i]);
        lua_rawseti(L, -2, (int)i + 1);
    }
    lua_setfield(L, -2, "consumers");
}

static void push_hold(lua_State *L, const hold_status *hold, int64_t skew_ms) {
    static const char *const reasons[] = {
        [HOLD_BACK_OFF] = "backOff",
        [HOLD_BREAKER] = "circuitBreaker",
        [HOLD_RATE] = "rateLimit",
        [HOLD_CALLS_PER_KEY] = "maxSessionPerKey",
        [HOLD_FULL_DESTINATION] = "fullDestination",
        [HOLD_STALL] = "dataSource",
    };
    lua_newtable(L);
    runtime_set_bytes(L, "listener", bytes_of(hold->consumer));
    runtime_set_bytes(L, "reason", bytes_of(reasons[hold->reason]));
    runtime_set_bytes(L, "cause", bytes_of(hold->cause));
    if (hold->until_ms)
        runtime_set_number(L, "untilTime", (double)(hold->until_ms - skew_ms));
    if (hold->keys)
        runtime_set_number(L, "keys", (double)hold->keys);
}

static size_t read_size(lua_State *L, const char *key) {
    double number = runtime_field_number(L, 2, key, 0x1p53);
    return number < 0x1p53 ? (size_t)(number > 0 ? number : 0) : SIZE_MAX;
}

static void set_tally(lua_State *L, const int64_t *tally) {
    pg_flow_counts pg = pg_timers_read_counts();
    lua_newtable(L);
    runtime_set_number(L, "waiting", (double)(tally[TALLY_TIMERS] + pg.waiting));
    runtime_set_number(L, "fired", (double)(tally[TALLY_TIMERS_FIRED] + pg.fired));
    runtime_set_number(L, "withdrawn", (double)tally[TALLY_TIMERS_WITHDRAWN]);
    lua_setfield(L, -2, "timers");
    lua_newtable(L);
    runtime_set_number(L, "kept", (double)(tally[TALLY_STEPS] + pg.steps_kept));
    runtime_set_number(L, "stored", (double)(tally[TALLY_STEPS_STORED] + pg.steps_stored));
    lua_setfield(L, -2, "steps");
}

static int status(lua_State *L) {
    broker *b = runtime_check_handle(L, 1);
    bool paged = lua_istable(L, 2);
    int64_t after = paged ? (int64_t)runtime_field_number(L, 2, "after", 0) : 0;
    size_t limit = paged ? read_size(L, "limit") : SIZE_MAX;
    holdings *h = push_holdings(L);
    const broker_status *s = &h->status;
    status_read(b, after, limit, &h->status);
    int64_t now_ms = clock_wall_ms(), skew_ms = clock_steady_ms() - now_ms;
    lua_newtable(L);
    if (s->next_page)
        runtime_set_number(L, "nextPage", (double)s->next_page);
    runtime_set_number(L, "databaseBytes", (double)s->store.file_bytes);
    runtime_set_number(L, "walBytes", (double)s->store.wal_bytes);
    runtime_set_bytes(L, "refusing", s->refusal.code ? bytes_of(s->refusal.text) : NO_BYTES);
    const fault *held = &s->store.held_wal;
    runtime_set_bytes(L, "walHeld", held->code ? bytes_of(held->text) : NO_BYTES);
    runtime_set_histogram(L, "commitTime", &s->store.commit_time);
    runtime_set_histogram(L, "writerWait", &s->store.writer_wait);
    set_tally(L, s->store.tally);
    lua_createtable(L, (int)s->queues.count, 0);
    for (size_t i = 0; i < s->queues.count; i++) {
        push_queue(L, &s->queues.items[i], now_ms);
        lua_rawseti(L, -2, (int)i + 1);
    }
    lua_setfield(L, -2, "destinations");
    lua_newtable(L);
    for (size_t i = 0; i < s->holds.count; i++) {
        push_hold(L, &s->holds.items[i], skew_ms);
        lua_rawseti(L, -2, (int)i + 1);
    }
    lua_setfield(L, -2, "holds");
    empty_holdings(h);
    return 1;
}

static int refusal(lua_State *L) {
    fault f = {0};
    status_read_refusal(runtime_check_handle(L, 1), &f);
    runtime_push_bytes(L, f.code ? bytes_of(f.text) : NO_BYTES);
    return 1;
}

static void sight(void *user, const message *m, unsigned attempts, message_state state) {
    holdings *h = user;
    size_t body_len = m->body_len < h->body_limit ? m->body_len : h->body_limit;
    size_t size = sizeof *m + m->fields_len + body_len;
    message *copy = memcpy(memory_alloc(size), m, size);
    copy->body_len = (uint32_t)body_len;
    ARRAY_PUSH(h->sightings, (sighting){copy, m->body_len, attempts, state});
}

static void push_sighting(lua_State *L, const sighting *seen) {
    static const char *const states[] = {
        [STATE_WAITING] = "waiting",   [STATE_DELAYED] = "delayed",
        [STATE_RETRYING] = "retrying", [STATE_IN_FLIGHT] = "in flight",
        [STATE_SETTLED] = "in flight", [STATE_FINISHING] = "in flight"};
    const message *m = seen->message;
    char id[MESSAGE_ID_SIZE];
    lua_createtable(L, 0, 16);
    for (field i = 0; i <= FIELD_GROUP_ID; i++)
        runtime_set_bytes(L, HEADER_LUA(i), message_field(m, i));
    runtime_set_bytes(L, HEADER_LUA(HEADER_MESSAGE_ID), message_id_text(m, id));
    runtime_set_bytes(L, HEADER_LUA(FIELD_LETTER_ID), message_letter_id_text(m, id));
    runtime_set_bytes(L, "body", message_body(m));
    runtime_set_bytes(L, "state", bytes_of(states[seen->state]));
    runtime_set_bytes(L, HEADER_LUA(HEADER_PERSISTENT),
                      bytes_of(m->persistent ? "PERSISTENT" : "NON_PERSISTENT"));
    runtime_set_number(L, "bodyBytes", (double)seen->body_bytes);
    runtime_set_number(L, HEADER_LUA(HEADER_TIMESTAMP), (double)m->timestamp_ms);
    runtime_set_number(L, HEADER_LUA(HEADER_PRIORITY), m->priority);
    runtime_set_number(L, HEADER_LUA(HEADER_EXPIRATION), (double)m->expiration_ms);
    runtime_set_number(L, HEADER_LUA(HEADER_DELIVERY_TIME), (double)m->delivery_time_ms);
    runtime_set_number(L, HEADER_LUA(HEADER_DELIVERY_COUNT), seen->attempts);
    message_push_properties(L, m);
    lua_setfield(L, -2, "properties");
}

static bool read_walk(lua_State *L, holdings *h, walk *s, fault *f) {
    static const char *const actions[] = {"browse", "remove", "retry", "move", NULL};
    lua_getfield(L, 2, "action");
    *s = (walk){bytes_of(runtime_field_string(L, 2, "queue", "")),
                (walk_action)luaL_checkoption(L, -1, NULL, actions), .limit = read_size(L, "limit"),
                .visit = sight, .user = h};
    s->target = bytes_of(runtime_field_string(L, 2, "target", ""));
    s->dry = runtime_field_boolean(L, 2, "dryRun", false);
    h->body_limit = read_size(L, "bodyLimit");
    char *rest;
    s->next_place = strtoll(runtime_field_string(L, 2, "cursor", "0:0"), &rest, 10);
    s->last_position = *rest == ':' ? strtoll(rest + 1, &rest, 10) : -1;
    if (*rest || s->next_place < 0 || s->last_position < 0)
        return fault_set(f, FAULT_INVALID, "the cursor is not one that an earlier step returned");
    lua_getfield(L, 2, "ids");
    for (int i = 1; lua_istable(L, -1) && i <= (int)lua_objlen(L, -1); i++) {
        lua_rawgeti(L, -1, i);
        bytes id = string_at(L, -1);
        ARRAY_PUSH(h->ids, id);
        lua_pop(L, 1);
    }
    static const bytes no_ids[1];
    if (h->ids.count)
        qsort(h->ids.items, h->ids.count, sizeof(bytes), walk_compare_ids);
    s->ids = h->ids.count ? h->ids.items : lua_istable(L, -1) ? no_ids : NULL;
    s->id_count = h->ids.count;
    lua_getfield(L, 2, "selector");
    if (lua_isnil(L, -1))
        return true;
    s->selector = h->selector = selector_compile(string_at(L, -1), f);
    return s->selector != NULL;
}

static int walk_queue(lua_State *L) {
    broker *b = runtime_check_handle(L, 1);
    luaL_checktype(L, 2, LUA_TTABLE);
    holdings *h = push_holdings(L);
    walk s;
    fault f;
    const char *connection = runtime_field_string(L, 2, "connection", NULL);
    if (!read_walk(L, h, &s, &f) ||
        !(connection ? shared_walk_step(connection, &s, &f) : walk_step(b, &s, &f)))
        return runtime_push_fault(L, &f);
    lua_newtable(L);
    runtime_set_number(L, "count", (double)s.matched);
    char cursor[48];
    snprintf(cursor, sizeof cursor, "%" PRId64 ":%" PRId64, s.next_place, s.last_position);
    runtime_set_bytes(L, "cursor", s.finished ? NO_BYTES : bytes_of(cursor));
    lua_createtable(L, (int)h->sightings.count, 0);
    for (size_t i = 0; i < h->sightings.count; i++) {
        push_sighting(L, &h->sightings.items[i]);
        lua_rawseti(L, -2, (int)i + 1);
    }
    lua_setfield(L, -2, "messages");
    empty_holdings(h);
    return 1;
}

static int delete_destination(lua_State *L) {
    broker *b = runtime_check_handle(L, 1);
    int64_t discarded = 0;
    fault f;
    if (!broker_delete(b, runtime_check_bytes(L, 2), lua_toboolean(L, 3) ? NULL : &discarded, &f))
        return runtime_push_fault(L, &f);
    lua_pushnumber(L, (double)discarded);
    return 1;
}

static int retry_now(lua_State *L) {
    size_t count;
    fault f;
    if (!broker_retry_now(runtime_check_handle(L, 1), runtime_check_bytes(L, 2), &count, &f))
        return runtime_push_fault(L, &f);
    lua_pushnumber(L, (double)count);
    return 1;
}

static int due_in(lua_State *L) {
    lua_pushnumber(L, (double)(broker_next_due_ms(runtime_check_handle(L, 1)) - clock_steady_ms()));
    return 1;
}

static int advance(lua_State *L) {
    broker_advance(runtime_check_handle(L, 1), (int64_t)luaL_checknumber(L, 2));
    return 0;
}

int luaopen_broker(lua_State *L) {
    static const luaL_Reg functions[] = {{"open", open_broker},    {"close", close_broker},
                                         {"declare", declare},     {"destination", destination},
                                         {"commit", commit},       {"read", read_value},
                                         {"status", status},       {"refusal", refusal},
                                         {"walk", walk_queue},     {"delete", delete_destination},
                                         {"retry_now", retry_now}, {"due_in", due_in},
                                         {"advance", advance},     {NULL, NULL}};
    luaL_newlib(L, functions);
    return 1;
}
