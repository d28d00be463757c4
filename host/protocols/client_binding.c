#include "protocols/nng/nng_client.h"
#include "protocols/stomp/stomp_client.h"
#include "runtime/runtime.h"

#define SENDER "moonbean.Sender"
#define SESSION "moonbean.Session"
#define TIMEOUT_DEFAULT_MS 30000

// Pushes a userdata that will own a client.
static void **push_owner(lua_State *L, const char *type) {
    void **owner = lua_newuserdata(L, sizeof *owner);
    *owner = NULL;
    luaL_setmetatable(L, type);
    return owner;
}

static void *check_client(lua_State *L, const char *type) {
    void **owner = luaL_checkudata(L, 1, type);
    luaL_argcheck(L, *owner, 1, "it is closed");
    return *owner;
}

static void *disown(lua_State *L, const char *type) {
    void **owner = luaL_checkudata(L, 1, type), *client = *owner;
    *owner = NULL;
    return client;
}

static int push_result(lua_State *L, bool ok, const fault *f) {
    lua_pushboolean(L, ok);
    return ok ? 1 : runtime_push_fault(L, f);
}

static void put_headers(lua_State *L, int index, frame_writer w) {
    luaL_checktype(L, index, LUA_TTABLE);
    for (lua_pushnil(L); lua_next(L, index); lua_pop(L, 1)) {
        luaL_checktype(L, -2, LUA_TSTRING);
        bytes name = runtime_check_bytes(L, -2);
        if (!bytes_equal(name, BYTES("content-length")))
            frame_put(w, name, runtime_check_bytes(L, -1));
    }
}

static int sender_headers(lua_State *L) {
    put_headers(L, 2, nng_client_headers(check_client(L, SENDER)));
    return 0;
}

static int sender_send(lua_State *L) {
    fault f;
    return push_result(L, nng_client_send(check_client(L, SENDER), runtime_check_bytes(L, 2), &f),
                       &f);
}

static int sender_flush(lua_State *L) {
    fault f;
    return push_result(L, nng_client_flush(check_client(L, SENDER), &f), &f);
}

static int sender_confirmed(lua_State *L) {
    lua_pushnumber(L, (double)nng_client_confirmed(check_client(L, SENDER)));
    return 1;
}

static int sender_close(lua_State *L) {
    nng_client_close(disown(L, SENDER));
    return 0;
}

static int open_sender(lua_State *L) {
    nng_client_options options = {
        .url = runtime_field_string(L, 1, "url", ""),
        .token = runtime_field_string(L, 1, "token", NULL),
        .ca_path = runtime_field_string(L, 1, "ca", NULL),
        .timeout_ms = (int)runtime_field_number(L, 1, "timeoutMs", TIMEOUT_DEFAULT_MS),
    };
    fault f;
    void **owner = push_owner(L, SENDER);
    *owner = nng_client_open(&options, &f);
    return *owner ? 1 : runtime_push_fault(L, &f);
}

static int session_write(lua_State *L) {
    bool has_body = !lua_isnoneornil(L, 4);
    bytes body = has_body ? runtime_check_bytes(L, 4) : NO_BYTES;
    frame_writer w = stomp_client_begin(check_client(L, SESSION), runtime_check_bytes(L, 2));
    put_headers(L, 3, w);
    if (has_body)
        frame_end_with(w, body);
    else
        frame_end(w);
    return 0;
}

static int session_read(lua_State *L) {
    frame fr;
    fault f;
    frame_status status = stomp_client_next(check_client(L, SESSION), luaL_checkint(L, 2), &fr, &f);
    if (status == FRAME_BAD)
        return runtime_push_fault(L, &f);
    if (status == FRAME_PARTIAL) {
        lua_pushboolean(L, false);
        return 1;
    }
    lua_createtable(L, 0, 3);
    runtime_set_bytes(L, "command", fr.command);
    runtime_set_bytes(L, "body", fr.body);
    lua_createtable(L, 0, (int)fr.header_count);
    for (size_t i = fr.header_count; i-- > 0;) { // backwards, as the first of a name counts
        runtime_push_bytes(L, fr.headers[i].name);
        runtime_push_bytes(L, fr.headers[i].value);
        lua_rawset(L, -3);
    }
    lua_setfield(L, -2, "headers");
    return 1;
}

static int session_close(lua_State *L) {
    stomp_client_close(disown(L, SESSION));
    return 0;
}

static int open_session(lua_State *L) {
    stomp_client_options options = {
        .url = runtime_field_string(L, 1, "url", ""),
        .passcode = runtime_field_string(L, 1, "token", NULL),
        .ca_path = runtime_field_string(L, 1, "ca", NULL),
        .timeout_ms = (int)runtime_field_number(L, 1, "timeoutMs", TIMEOUT_DEFAULT_MS),
        .trusting = true,
    };
    fault f;
    void **owner = push_owner(L, SESSION);
    *owner = stomp_client_open(&options, &f);
    return *owner ? 1 : runtime_push_fault(L, &f);
}

static void define(lua_State *L, const char *type, const luaL_Reg *methods) {
    luaL_newmetatable(L, type);
    luaL_setfuncs(L, methods, 0);
    lua_getfield(L, -1, "close");
    lua_setfield(L, -2, "__gc");
    lua_pushvalue(L, -1);
    lua_setfield(L, -2, "__index");
    lua_pop(L, 1);
}

int luaopen_client(lua_State *L) {
    static const luaL_Reg sender[] = {{"headers", sender_headers}, {"send", sender_send},
                                      {"flush", sender_flush},     {"confirmed", sender_confirmed},
                                      {"close", sender_close},     {NULL, NULL}};
    static const luaL_Reg session[] = {
        {"write", session_write}, {"read", session_read}, {"close", session_close}, {NULL, NULL}};
    static const luaL_Reg functions[] = {
        {"sender", open_sender}, {"session", open_session}, {NULL, NULL}};
    define(L, SENDER, sender);
    define(L, SESSION, session);
    luaL_newlib(L, functions);
    return 1;
}
