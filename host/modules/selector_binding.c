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
    return (value){VALUE_STRING, .text = runtime_check_bytes(L, index)};
}

// Pushes a userdata that lists the table's entries, and ends with one that has no name.
static const entry *check_entries(lua_State *L, int index) {
    luaL_checktype(L, index, LUA_TTABLE);
    size_t count = 0, i = 0;
    for (lua_pushnil(L); lua_next(L, index); lua_pop(L, 1))
        count++;
    entry *entries = lua_newuserdata(L, (count + 1) * sizeof *entries);
    for (lua_pushnil(L); i < count && lua_next(L, index); lua_pop(L, 1)) {
        luaL_argcheck(L, lua_type(L, -2) == LUA_TSTRING, index, "names must be strings");
        entries[i++] = (entry){runtime_check_bytes(L, -2), check_value(L, -1)};
    }
    entries[i].name = NO_BYTES;
    return entries;
}

static message *make_message(const entry *properties, const entry *headers, fault *f) {
    draft d = {0};
    draft_begin(&d);
    for (; properties->name.ptr; properties++)
        draft_property(&d, properties->name, properties->v);
    bool good = true;
    char scratch[VALUE_TEXT_SIZE];
    for (; good && headers->name.ptr; headers++)
        good = draft_header(&d, headers->name, value_text(headers->v, scratch), f);
    message *m = good ? draft_finish(&d, BYTES(""), f) : NULL;
    draft_free(&d);
    return m;
}

static int matches(lua_State *L) {
    bytes text = runtime_check_bytes(L, 1);
    unsigned delivery_count = (unsigned)luaL_optinteger(L, 4, 1);
    lua_settop(L, 4);
    const entry *properties = check_entries(L, 2), *headers = check_entries(L, 3);
    fault f;
    selector *s = selector_compile(text, &f);
    message *m = s ? make_message(properties, headers, &f) : NULL;
    bool answered = m != NULL;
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
