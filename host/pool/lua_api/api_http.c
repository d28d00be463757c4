// `ctx.http`.
#include "pool/lua_api/api.h"
#include "runtime/int64.h"
#include "runtime/marshal.h"
#include "runtime/runtime.h"

#include <strings.h>

#define MOST_HEADERS 128
// The share of the call's remaining time that a request gets by default, so that the handler can
// still catch its failure.
#define DEFAULT_TIMEOUT_PERCENT 90
#define SHORTAGE_DELAY_MS 250

enum { REQUEST = 2 };

typedef struct {
    http_client_request request;
    http_client_header headers[MOST_HEADERS + 1];
    bool typed; // it has a content-type
} parsed_request;

// Pushes a member of the request, and leaves it on the stack to keep it alive.
static bool push_member(lua_State *L, const char *key) {
    lua_pushstring(L, key);
    lua_rawget(L, REQUEST);
    return !lua_isnil(L, -1);
}

static void check_keys(lua_State *L) {
    static const char *const keys[] = {"method",  "url", "headers",     "body",
                                       "timeout", "ca",  "certificate", "key"};
    if (!lua_istable(L, REQUEST))
        luaL_error(L, "ctx.http:request: expected a table, got %s", luaL_typename(L, REQUEST));
    for (lua_pushnil(L); lua_next(L, REQUEST); lua_pop(L, 1)) {
        const char *key = api_check_string(L, -2, "a key of the request").ptr;
        bool known = false;
        for (size_t i = 0; i < COUNT_OF(keys); i++)
            known = known || strcmp(keys[i], key) == 0;
        if (!known)
            luaL_error(
                L,
                "ctx.http:request: unknown key '%s'; the keys are method, url, headers, body, "
                "timeout, ca, certificate and key",
                key);
    }
}

static void parse_headers(lua_State *L, parsed_request *p) {
    int table = lua_gettop(L);
    if (!lua_istable(L, table))
        luaL_error(L, "the request's headers: expected a table, got %s", luaL_typename(L, table));
    for (lua_pushnil(L); lua_next(L, table); lua_pushvalue(L, -2)) {
        if (p->request.header_count == MOST_HEADERS)
            luaL_error(L, "a request can have at most %d headers", MOST_HEADERS);
        luaL_checkstack(L, LUA_MINSTACK, "ctx.http");
        bytes name = api_check_string(L, -2, "a header's name");
        int64_to_text(L, -1);
        p->headers[p->request.header_count++] =
            (http_client_header){name, api_check_string(L, -1, name.ptr)};
        p->typed = p->typed || strcasecmp(name.ptr, "content-type") == 0;
    }
}

static void parse_request(lua_State *L, runner *r, parsed_request *p) {
    check_keys(L);
    http_client_request *request = &p->request;
    *request = (http_client_request){.headers = p->headers};
    p->typed = false;
    push_member(L, "url");
    request->url = api_check_string(L, -1, "the request's url");
    if (push_member(L, "method"))
        request->method = api_check_string(L, -1, "the request's method");
    if (push_member(L, "timeout") &&
        (request->timeout_ms = api_check_duration(L, -1, "the request's timeout")) == 0)
        luaL_error(L, "the request's timeout: expected more than 0");
    if (push_member(L, "ca"))
        request->ca = api_check_string(L, -1, "the request's ca");
    if (push_member(L, "certificate"))
        request->certificate = api_check_string(L, -1, "the request's certificate");
    if (push_member(L, "key"))
        request->key = api_check_string(L, -1, "the request's key");
    if (push_member(L, "headers"))
        parse_headers(L, p);
    if (!push_member(L, "body"))
        return;
    request->body = api_check_body(L, r, lua_gettop(L), "the request's body");
    if (lua_istable(L, -1) && !p->typed)
        p->headers[request->header_count++] =
            (http_client_header){BYTES("content-type"), BYTES("application/json")};
}

static void set_headers(lua_State *L, const http_client_header *headers, size_t count) {
    lua_createtable(L, 0, (int)count);
    for (size_t i = 0; i < count; i++) {
        runtime_push_bytes(L, headers[i].name);
        runtime_push_bytes(L, headers[i].value);
        lua_rawset(L, -3);
    }
    lua_setfield(L, -2, "headers");
}

// They see the request as it would be sent.
static int ask_surroundings(lua_State *L, runner *r, const http_client_request *request) {
    fault f;
    if (!http_client_check(request, &f))
        return luaL_error(L, "ctx.http:request: %s", f.text);
    luaL_checkstack(L, LUA_MINSTACK, "ctx.http");
    lua_newtable(L);
    bytes usual = request->body.ptr ? BYTES("POST") : BYTES("GET");
    runtime_set_bytes(L, "method", request->method.ptr ? request->method : usual);
    runtime_set_bytes(L, "url", request->url);
    runtime_set_bytes(L, "body", request->body);
    runtime_set_bytes(L, "ca", request->ca);
    runtime_set_bytes(L, "certificate", request->certificate);
    runtime_set_bytes(L, "key", request->key);
    runtime_set_number(L, "timeout", (double)request->timeout_ms);
    set_headers(L, request->headers, request->header_count);
    bytes encoded = marshal_encode(L);
    r->scratch.len = 0;
    watch_mark(&r->watch, WATCH_QUEUED, 0);
    r->services->surroundings->request(r->services->surroundings, encoded, &r->scratch);
    watch_mark(&r->watch, 0, WATCH_QUEUED);
    marshal_decode(L, buffer_bytes(&r->scratch));
    return lua_istable(L, -1) ? 1 : luaL_error(L, "ctx.http:request: %s", lua_tostring(L, -1));
}

static int http_request(lua_State *L) {
    runner *r = api_enter(L, HANDLE_HTTP);
    parsed_request p;
    parse_request(L, r, &p);
    api_block(L, r, "ctx.http:request");
    int64_t remaining_ms = watch_remaining_ms(&r->watch);
    if (!p.request.timeout_ms)
        p.request.timeout_ms = remaining_ms * DEFAULT_TIMEOUT_PERCENT / 100 + 1;
    if (r->services->surroundings)
        return ask_surroundings(L, r, &p.request);
    if (p.request.timeout_ms > remaining_ms)
        p.request.timeout_ms = remaining_ms + 1;
    if (!r->http)
        r->http = http_client_open();
    fault f;
    http_client_reply reply;
    watch_mark(&r->watch, WATCH_QUEUED, 0);
    http_client_await_turn(r->http);
    watch_mark(&r->watch, WATCH_IN_HOST, WATCH_QUEUED);
    bool replied = http_client_send(r->http, &p.request, &reply, &f);
    watch_mark(&r->watch, 0, WATCH_IN_HOST);
    if (!replied && f.code == FAULT_FULL)
        return api_end_call(
            L, r,
            (verdict){OUTCOME_SNOOZED, .reason = bytes_of(f.text), .delay_ms = SHORTAGE_DELAY_MS});
    if (!replied)
        return luaL_error(L, "ctx.http:request: %s", f.text);
    lua_createtable(L, 0, 3);
    runtime_set_number(L, "status", reply.status);
    runtime_set_bytes(L, "body", reply.body);
    set_headers(L, reply.headers, reply.header_count);
    return 1;
}

const handle_member api_http[] = {{"request", .method = http_request}, {0}};
