// `message`. A field becomes a Lua value only when it is read.
#include "modules/json.h"
#include "pool/lua_api/api.h"
#include "runtime/int64.h"
#include "runtime/message_value.h"
#include "runtime/runtime.h"

static const message *message_of(const runner *r) {
    return r->transaction.delivery->message;
}

static void get_field(lua_State *L, runner *r, int id) {
    runtime_push_bytes(L, message_field(message_of(r), (field)id));
}

static void get_cached(lua_State *L, runner *r, int slot) {
    if (handle_push_cached(L, r, (cache_slot)slot))
        return;
    if (slot == CACHE_BODY)
        runtime_push_bytes(L, message_body(message_of(r)));
    else
        message_push_properties(L, message_of(r));
    handle_cache(L, r, (cache_slot)slot);
}

enum { ID, TIMESTAMP, EXPIRATION, DELIVERY_TIME, PRIORITY, MODE, REDELIVERED, DELIVERY_COUNT };

static void get_header(lua_State *L, runner *r, int header) {
    const message *m = message_of(r);
    char id[MESSAGE_ID_SIZE];
    switch (header) {
    case ID:
        runtime_push_bytes(L, message_id_text(m, id));
        break;
    case TIMESTAMP:
        int64_push(L, m->timestamp_ms);
        break;
    case EXPIRATION:
        int64_push(L, m->expiration_ms);
        break;
    case DELIVERY_TIME:
        int64_push(L, m->delivery_time_ms);
        break;
    case PRIORITY:
        lua_pushinteger(L, m->priority);
        break;
    case MODE:
        lua_pushstring(L, m->persistent ? "PERSISTENT" : "NON_PERSISTENT");
        break;
    case REDELIVERED:
        lua_pushboolean(L, r->transaction.delivery->count > 1);
        break;
    default:
        lua_pushinteger(L, r->transaction.delivery->count);
    }
}

static int message_json(lua_State *L) {
    const runner *r = handle_check(L, HANDLE_MESSAGE);
    fault f;
    delivery *d = r->transaction.delivery;
    bytes body = message_body(d->message);
    d->decoded = true;
    if (d->prepared ? json_decode_packed(L, d->prepared, body, &f) : json_decode(L, body, &f))
        return 1;
    return handle_raise(L, JSON_ERROR_CODE, lua_pushfstring(L, "the body is not JSON: %s", f.text));
}

const handle_member api_message[] = {
    {"json", .method = message_json},
    {"body", .get = get_cached, CACHE_BODY},
    {"properties", .get = get_cached, CACHE_PROPERTIES},
    {"destination", .get = get_field, FIELD_DESTINATION},
    {"correlationId", .get = get_field, FIELD_CORRELATION_ID},
    {"producerId", .get = get_field, FIELD_PRODUCER_ID},
    {"replyTo", .get = get_field, FIELD_REPLY_TO},
    {"type", .get = get_field, FIELD_TYPE},
    {"contentType", .get = get_field, FIELD_CONTENT_TYPE},
    {"groupId", .get = get_field, FIELD_GROUP_ID},
    {"id", .get = get_header, ID},
    {"timestamp", .get = get_header, TIMESTAMP},
    {"expiration", .get = get_header, EXPIRATION},
    {"deliveryTime", .get = get_header, DELIVERY_TIME},
    {"priority", .get = get_header, PRIORITY},
    {"deliveryMode", .get = get_header, MODE},
    {"redelivered", .get = get_header, REDELIVERED},
    {"deliveryCount", .get = get_header, DELIVERY_COUNT},
    {0},
};
