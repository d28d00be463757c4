#include "modules/json.h"

#include "modules/json_shape.h"
#include "modules/scratch.h"
#include "runtime/int64.h"
#include "runtime/runtime.h"

// The host's own replies carry many bodies, so this is far above any limit on one. It stops a table
// that shares its branches, whose text can be exponentially larger than it is.
#define MAX_ENCODED_BYTES ((size_t)256 << 20)

static int decode(lua_State *L) {
    luaL_checktype(L, 1, LUA_TSTRING);
    fault f;
    json_reading how = json_check_reading(L, 2);
    return json_decode_as(L, runtime_check_bytes(L, 1), how, &f) ? 1 : runtime_push_fault(L, &f);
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

static int decimal_to_text(lua_State *L) {
    lua_pushlstring(L, luaL_checkudata(L, 1, JSON_DECIMAL_METATABLE), lua_objlen(L, 1));
    return 1;
}

// A fraction is refused, as it has been rounded already.
static int decimal(lua_State *L) {
    luaL_checkany(L, 1);
    int64_to_text(L, 1);
    if (lua_type(L, 1) != LUA_TSTRING)
        return luaL_error(L, "json.decimal: expected text such as \"12.50\", got %s",
                          luaL_typename(L, 1));
    bytes text = runtime_check_bytes(L, 1);
    if (!json_is_number(text))
        return luaL_error(L, "json.decimal: '%s' is not a number as JSON spells one", text.ptr);
    memcpy(lua_newuserdata(L, text.len), text.ptr, text.len);
    if (luaL_newmetatable(L, JSON_DECIMAL_METATABLE)) {
        lua_pushcfunction(L, decimal_to_text);
        lua_setfield(L, -2, "__tostring");
    }
    lua_setmetatable(L, -2);
    return 1;
}

int luaopen_json(lua_State *L) {
    static const luaL_Reg functions[] = {
        {"decode", decode}, {"encode", encode}, {"array", array}, {"decimal", decimal}, {0}};
    luaL_newlib(L, functions);
    json_push_null(L);
    lua_setfield(L, -2, "null");
    return 1;
}
