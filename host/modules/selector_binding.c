#include "message/draft.h"
#include "runtime/int64.h"
#include "runtime/runtime.h"
#include "selector/selector.h"

#include <stdlib.h>

typedef struct {
    bytes name;
    value v;
} entry;

static int check(lua_State *L) {
    fault f;
    selector *s = selector_compile(runtime_check_bytes(L, 1), &f);
    if (!s)
        return runtime_push_fault(L, &f);
    selector_free(s);
    lua_pushboolean(L, true);
    return 1;
}

static value check_value(lua_State *L, int index) {
    value v = {.type = VALUE_INTEGER};
    if (int64_read(L, index, &v.integer))
        return v;
    if (lua_type(L, index) == LUA_TNUMBER)
        return (value){VALUE_DOUBLE, .real = lua_tonumber(L, index)};
    if (lua_isboolean(L, index))
        return (value){VALUE_BOOLEAN, .boolean = lua_toboolean(L, index)};
    luaL_checktype(L, index, LUA_TSTRING);
    return (value){VALUE_STRING, .text = runtime_check_bytes(L, index)};
}

// Lists the entries of a field of the second argument, in a userdata that stays on the stack. The
// last entry has no name.
static const entry *check_entries(lua_State *L, const char *key) {
    static const entry none;
    lua_getfield(L, 2, key);
    int table = lua_gettop(L);
    if (lua_isnil(L, table))
        return &none;
    luaL_checktype(L, table, LUA_TTABLE);
    size_t count = 0, i = 0;
    for (lua_pushnil(L); lua_next(L, table); lua_pop(L, 1))
        count++;
    entry *entries = lua_newuserdata(L, (count + 1) * sizeof *entries);
    for (lua_pushnil(L); i < count && lua_next(L, table); lua_pop(L, 1)) {
        luaL_checktype(L, -2, LUA_TSTRING);
        entries[i++] = (entry){runtime_check_bytes(L, -2), check_value(L, -1)};
    }
    entries[i] = none;
    return entries;
}

static message *read_message(lua_State *L, fault *f) {
    const entry *properties = check_entries(L, "properties"),
                *headers = check_entries(L, "headers");
    bytes type = bytes_of(runtime_field_string(L, 2, "type", NULL));
    double priority = runtime_field_number(L, 2, "priority", PRIORITY_DEFAULT);
    luaL_argcheck(L, priority >= 0 && priority < PRIORITY_COUNT, 2, "the priority is out of range");

    draft d = {0};
    draft_begin(&d);
    d.priority = (int)priority;
    if (type.ptr)
        draft_field(&d, FIELD_TYPE, type);
    for (; properties->name.ptr; properties++)
        draft_property(&d, properties->name, properties->v);
    bool good = draft_destination(&d, BYTES("trial"), f);
    char scratch[VALUE_TEXT_SIZE];
    for (; good && headers->name.ptr; headers++)
        good = draft_header(&d, headers->name, value_text(headers->v, scratch), f);
    message *m = good ? draft_finish(&d, BYTES(""), f) : NULL;
    draft_free(&d);
    return m;
}

static int matches(lua_State *L) {
    bytes text = runtime_check_bytes(L, 1);
    luaL_checktype(L, 2, LUA_TTABLE);
    unsigned delivery_count = (unsigned)luaL_optinteger(L, 3, 1);
    fault f;
    message *m = read_message(L, &f);
    selector *s = m ? selector_compile(text, &f) : NULL;
    bool answered = s != NULL;
    lua_pushboolean(L, answered && selector_matches(s, m, delivery_count));
    free(m);
    selector_free(s);
    return answered ? 1 : runtime_push_fault(L, &f);
}

int luaopen_selector(lua_State *L) {
    static const luaL_Reg functions[] = {{"check", check}, {"matches", matches}, {0}};
    luaL_newlib(L, functions);
    return 1;
}
