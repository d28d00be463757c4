// `message`. A field becomes a Lua value only when it is read.
#include "message/header.h"
#include "modules/body_text.h"
#include "modules/json.h"
#include "modules/scratch.h"
#include "pool/lua_api/api.h"
#include "runtime/int64.h"
#include "runtime/message_value.h"
#include "runtime/runtime.h"

#include <strings.h>

#define PREFETCH_BYTES 512

static const message *message_of(lua_State *L, const runner *r) {
    return handle_delivery(L, r)->message;
}

static void get_field(lua_State *L, runner *r, int id) {
    runtime_push_bytes(L, message_field(message_of(L, r), (field)id));
}

static void get_cached(lua_State *L, runner *r, int slot) {
    if (handle_push_cached(L, r, (cache_slot)slot))
        return;
    if (slot == CACHE_BODY)
        runtime_push_bytes(L, message_body(message_of(L, r)));
    else
        message_push_properties(L, message_of(L, r));
    handle_cache(L, r, (cache_slot)slot);
}

static void get_header(lua_State *L, runner *r, int header) {
    const message *m = message_of(L, r);
    char id[MESSAGE_ID_SIZE];
    switch (header) {
    case HEADER_MESSAGE_ID:
        runtime_push_bytes(L, message_id_text(m, id));
        break;
    case HEADER_TIMESTAMP:
        int64_push(L, m->timestamp_ms);
        break;
    case HEADER_EXPIRATION:
        int64_push(L, m->expiration_ms);
        break;
    case HEADER_DELIVERY_TIME:
        int64_push(L, m->delivery_time_ms);
        break;
    case HEADER_PRIORITY:
        lua_pushinteger(L, m->priority);
        break;
    case HEADER_PERSISTENT:
        lua_pushstring(L, m->persistent ? "PERSISTENT" : "NON_PERSISTENT");
        break;
    case HEADER_REDELIVERED:
        lua_pushboolean(L, handle_delivery(L, r)->redelivered);
        break;
    default:
        lua_pushinteger(L, handle_delivery(L, r)->count);
    }
}

static labelled_body labelled(const message *m) {
    labelled_body body = {message_body(m), .content_type = message_field(m, FIELD_CONTENT_TYPE)};
    bytes name, wanted = BYTES(BODY_ENCODING_PROPERTY);
    value v;
    for (size_t cursor = 0; !body.encoding.ptr && message_next_property(m, &cursor, &name, &v);)
        if (name.len == wanted.len && strncasecmp(name.ptr, wanted.ptr, name.len) == 0 &&
            (v.type == VALUE_TEXT || v.type == VALUE_STRING))
            body.encoding = v.text;
    return body;
}

// The text may be in `room`, which the caller frees. A body that no attempt could read rejects its
// message, as one that is not JSON does.
static bytes read_text(lua_State *L, const message *m, buffer *room) {
    bytes text;
    fault f;
    if (body_text(labelled(m), room, &text, &f))
        return text;
    buffer_free(room);
    const char *problem = lua_pushfstring(L, "the body cannot be read: %s", f.text);
    if (f.code == FAULT_INVALID || f.code == FAULT_TOO_LARGE)
        handle_raise(L, JSON_ERROR_CODE, problem);
    luaL_error(L, "%s", problem);
    return NO_BYTES;
}

static int message_text(lua_State *L) {
    const message *m = message_of(L, handle_check(L, HANDLE_MESSAGE));
    buffer *room = scratch_push(L);
    runtime_push_bytes(L, read_text(L, m, room));
    buffer_free(room);
    return 1;
}

// The messages of a large batch have left the cache by the time that the handler gets to them.
static void prefetch(const delivery *d) {
    memory_prefetch(d->message, d->prepared ? sizeof *d->message : PREFETCH_BYTES);
    if (d->prepared)
        memory_prefetch(d->prepared, PREFETCH_BYTES);
    if (d->companion)
        memory_prefetch(d->companion, sizeof *d);
}

// Nearly every body is plain, so only one that is not JSON as it stands is looked at further.
static int message_json(lua_State *L) {
    delivery *d = handle_delivery(L, handle_check(L, HANDLE_MESSAGE));
    json_reading how = json_check_reading(L, 2);
    how.packed = d->prepared;
    d->decoded = true;
    if (d->companion)
        prefetch(d->companion);
    fault f;
    if (json_decode_as(L, message_body(d->message), how, &f))
        return 1;
    buffer *room = scratch_push(L);
    bytes text = read_text(L, d->message, room);
    how.packed = NULL;
    bool decoded = room->ptr && json_decode_as(L, text, how, &f);
    buffer_free(room);
    if (decoded)
        return 1;
    return handle_raise(L, JSON_ERROR_CODE, lua_pushfstring(L, "the body is not JSON: %s", f.text));
}

const handle_member api_message[] = {
    {"json", .method = message_json},
    {"text", .method = message_text},
    {"reject", .method = api_reject_message},
    {"body", .get = get_cached, CACHE_BODY},
    {"properties", .get = get_cached, CACHE_PROPERTIES},
    {HEADER_LUA(FIELD_DESTINATION), .get = get_field, FIELD_DESTINATION},
    {HEADER_LUA(FIELD_CORRELATION_ID), .get = get_field, FIELD_CORRELATION_ID},
    {HEADER_LUA(FIELD_PRODUCER_ID), .get = get_field, FIELD_PRODUCER_ID},
    {HEADER_LUA(FIELD_REPLY_TO), .get = get_field, FIELD_REPLY_TO},
    {HEADER_LUA(FIELD_TYPE), .get = get_field, FIELD_TYPE},
    {HEADER_LUA(FIELD_CONTENT_TYPE), .get = get_field, FIELD_CONTENT_TYPE},
    {HEADER_LUA(FIELD_GROUP_ID), .get = get_field, FIELD_GROUP_ID},
    {HEADER_LUA(HEADER_MESSAGE_ID), .get = get_header, HEADER_MESSAGE_ID},
    {HEADER_LUA(HEADER_TIMESTAMP), .get = get_header, HEADER_TIMESTAMP},
    {HEADER_LUA(HEADER_EXPIRATION), .get = get_header, HEADER_EXPIRATION},
    {HEADER_LUA(HEADER_DELIVERY_TIME), .get = get_header, HEADER_DELIVERY_TIME},
    {HEADER_LUA(HEADER_PRIORITY), .get = get_header, HEADER_PRIORITY},
    {HEADER_LUA(HEADER_PERSISTENT), .get = get_header, HEADER_PERSISTENT},
    {HEADER_LUA(HEADER_REDELIVERED), .get = get_header, HEADER_REDELIVERED},
    {HEADER_LUA(HEADER_DELIVERY_COUNT), .get = get_header, HEADER_DELIVERY_COUNT},
    {0},
};
