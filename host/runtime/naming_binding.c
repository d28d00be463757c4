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
    destination_spelling s;
    if (!destination_read(runtime_check_bytes(L, 1), &s))
        return 0;
    runtime_push_bytes(L, s.name);
    lua_pushstring(L, s.stated ? kinds[s.kind] : NULL);
    return 2;
}

static int source(lua_State *L) {
    static const char *const usual[] = {"queue", "topic", NULL};
    destination_source found;
    fault f;
    if (!destination_parse_source(runtime_check_bytes(L, 1),
                                  (destination_kind)luaL_checkoption(L, 2, "queue", usual), &found,
                                  &f))
        return runtime_push_fault(L, &f);
    lua_pushstring(L, found.canonical);
    lua_pushstring(L, found.subscription[0] ? found.subscription : NULL);
    return 2;
}

int luaopen_naming(lua_State *L) {
    static const luaL_Reg functions[] = {{"usual_header", usual_header},
                                         {"split", split},
                                         {"read", read_spelling},
                                         {"source", source},
                                         {NULL, NULL}};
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
