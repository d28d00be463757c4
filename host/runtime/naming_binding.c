// moonbean.native.naming
#include "message/dead_letter.h"
#include "message/destination.h"
#include "message/header.h"
#include "runtime/runtime.h"

static const char *const kinds[] = {
    [DESTINATION_QUEUE] = "queue",         [DESTINATION_TOPIC] = "topic",
    [DESTINATION_TEMPORARY] = "temporary", [DESTINATION_SUBSCRIPTION] = "subscription",
    [DESTINATION_INBOUND] = "inbound",     [DESTINATION_OUTBOUND] = "outbound",
};

static int usual_header(lua_State *L) {
    bytes name = runtime_check_bytes(L, 1);
    int id = header_find(name);
    runtime_push_bytes(L, id == HEADER_NONE ? name : HEADER_TEXT(id));
    return 1;
}

static int split(lua_State *L) {
    bytes canonical = runtime_check_bytes(L, 1);
    destination_kind kind = destination_kind_of(canonical);
    bool prefixed = bytes_start_with(canonical, destination_prefix(kind));
    lua_pushstring(L, prefixed ? kinds[kind] : NULL);
    runtime_push_bytes(L, destination_name(canonical));
    return 2;
}

static int read_spelling(lua_State *L) {
    bytes text = runtime_check_bytes(L, 1);
    destination_kind kind;
    const char *start = text.ptr;
    if (!destination_read_prefix(&text, &kind))
        return 0;
    bytes prefix = {start, (size_t)(text.ptr - start)};
    bool stated = kind != DESTINATION_QUEUE || memmem(prefix.ptr, prefix.len, "ueue", 4);
    runtime_push_bytes(L, text);
    lua_pushstring(L, stated ? kinds[kind] : NULL);
    return 2;
}

int luaopen_naming(lua_State *L) {
    static const luaL_Reg functions[] = {
        {"usual_header", usual_header}, {"split", split}, {"read", read_spelling}, {NULL, NULL}};
    luaL_newlib(L, functions);
    lua_newtable(L);
    for (int id = 0; id < HEADER_COUNT; id++)
        if (*HEADER_LUA(id) && HEADER_TEXT(id).len)
            runtime_set_bytes(L, HEADER_LUA(id), HEADER_TEXT(id));
    lua_setfield(L, -2, "HEADER");
    lua_newtable(L);
    for (destination_kind kind = 0; kind <= DESTINATION_OUTBOUND; kind++)
        runtime_set_bytes(L, kinds[kind], destination_prefix(kind));
    runtime_set_bytes(L, "deadLetters", BYTES(DEAD_LETTER_PREFIX));
    lua_setfield(L, -2, "PREFIX");
    runtime_set_bytes(L, "DAMAGED_QUEUE", BYTES(DAMAGED_QUEUE));
    return 1;
}
