#include "modules/json.h"

#include "modules/scratch.h"
#include "runtime/runtime.h"

// The host's own replies carry many bodies, so this is far above any limit on one. It stops a table
// that shares its branches, whose text can be exponentially larger than it is.
#define MAX_ENCODED_BYTES ((size_t)256 << 20)

static int decode(lua_State *L) {
    luaL_checktype(L, 1, LUA_TSTRING);
    fault f;
    return json_decode(L, runtime_check_bytes(L, 1), &f) ? 1 : runtime_push_fault(L, &f);
}

static int encode(lua_State *L) {
    luaL_checkany(L, 1);
    json_style style = {0};
    if (!lua_isnoneornil(L, 2)) {
        luaL_checktype(L, 2, LUA_TTABLE);
        style.pretty = runtime_field_boolean(L, 2, "pretty", false);
        style.lossy = runtime_field_boolean(L, 2, "lossy", false);
    }
    buffer *out = scratch_push(L);
    fault f;
    bool encoded = json_encode_styled(L, 1, style, out, MAX_ENCODED_BYTES, &f);
    if (encoded)
        runtime_push_bytes(L, buffer_bytes(out));
    buffer_free(out);
    return encoded ? 1 : luaL_error(L, "%s", f.text);
}

static int array(lua_State *L) {
    if (lua_isnoneornil(L, 1)) {
        lua_newtable(L);
    } else {
        luaL_checktype(L, 1, LUA_TTABLE);
        lua_settop(L, 1);
    }
    json_mark_array(L);
    return 1;
}

int luaopen_json(lua_State *L) {
    static const luaL_Reg functions[] = {
        {"decode", decode}, {"encode", encode}, {"array", array}, {0}};
    luaL_newlib(L, functions);
    json_push_null(L);
    lua_setfield(L, -2, "null");
    return 1;
}
