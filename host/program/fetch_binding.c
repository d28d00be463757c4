// One HTTP request, for the commands that talk to a host.
#include "modules/http_client.h"
#include "runtime/runtime.h"

static int close_client(lua_State *L) {
    http_client_close(*(http_client **)lua_touserdata(L, 1));
    return 0;
}

static int fetch_request(lua_State *L) {
    luaL_checktype(L, 1, LUA_TTABLE);
    http_client_header headers[] = {
        {BYTES("content-type"), BYTES("application/json")},
        {BYTES("authorization"), bytes_of(runtime_field_string(L, 1, "authorization", NULL))},
    };
    http_client_request request = {
        .url = bytes_of(runtime_field_string(L, 1, "url", "")),
        .headers = headers,
        .header_count = headers[1].value.ptr ? 2 : 1,
        .body = bytes_of(runtime_field_string(L, 1, "json", NULL)),
        .timeout_ms = (int64_t)runtime_field_number(L, 1, "timeoutMs", 1),
        .ca_file = runtime_field_string(L, 1, "ca", NULL),
        .direct = true,
    };
    http_client_reply reply;
    fault f;
    if (!http_client_send(*(http_client **)lua_touserdata(L, lua_upvalueindex(1)), &request, &reply,
                          &f))
        return runtime_push_fault(L, &f);
    lua_pushinteger(L, reply.status);
    runtime_push_bytes(L, reply.body);
    return 2;
}

int luaopen_fetch(lua_State *L) {
    lua_newtable(L);
    http_client **client = (http_client **)lua_newuserdata(L, sizeof(http_client *));
    *client = NULL;
    lua_newtable(L);
    lua_pushcfunction(L, close_client);
    lua_setfield(L, -2, "__gc");
    lua_setmetatable(L, -2);
    *client = http_client_open();
    lua_pushcclosure(L, fetch_request, 1);
    lua_setfield(L, -2, "request");
    return 1;
}
