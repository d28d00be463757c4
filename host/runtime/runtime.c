#include "runtime/runtime.h"

#include "runtime/embedded.h"
#include "runtime/luajit_check.h"

#include <lualib.h>

bytes runtime_file(bytes path) {
    for (const embedded_file *file = embedded_files; file->path; file++)
        if (bytes_equal(path, bytes_of(file->path)))
            return file->content;
    return NO_BYTES;
}

static int search_embedded(lua_State *L) {
    const char *name = luaL_checkstring(L, 1);
    for (const luaL_Reg *binding = embedded_bindings; binding->name; binding++) {
        if (strcmp(binding->name, name) == 0) {
            lua_pushcfunction(L, binding->func);
            return 1;
        }
    }
    const char *chunk_name = lua_pushfstring(L, "@%s.lua", luaL_gsub(L, name, ".", "/"));
    bytes source = runtime_file(bytes_of(chunk_name + 1));
    if (!source.ptr)
        return 0;
    if (luaL_loadbuffer(L, source.ptr, source.len, chunk_name) != 0)
        return lua_error(L);
    return 1;
}

void runtime_open(lua_State *L) {
    luaL_openlibs(L);
    luajit_check(L);
    lua_getglobal(L, "table");
    lua_getfield(L, -1, "insert");
    lua_getglobal(L, "package");
    lua_getfield(L, -1, "loaders");
    lua_remove(L, -2);
    lua_pushinteger(L, 2); // after package.preload
    lua_pushcfunction(L, search_embedded);
    lua_call(L, 3, 0);
    lua_pop(L, 1);
}

int runtime_traceback(lua_State *L) {
    if (lua_isstring(L, 1))
        luaL_traceback(L, L, lua_tostring(L, 1), 1);
    return 1;
}

bytes runtime_check_bytes(lua_State *L, int index) {
    bytes text;
    text.ptr = luaL_checklstring(L, index, &text.len);
    return text;
}

void runtime_push_bytes(lua_State *L, bytes text) {
    if (text.ptr)
        lua_pushlstring(L, text.ptr, text.len);
    else
        lua_pushnil(L);
}

void *runtime_check_handle(lua_State *L, int index) {
    luaL_checktype(L, index, LUA_TLIGHTUSERDATA);
    return lua_touserdata(L, index);
}

int runtime_push_fault(lua_State *L, const fault *f) {
    lua_pushnil(L);
    lua_pushstring(L, f->text);
    lua_pushstring(L, fault_name(f->code));
    return 3;
}

// Pushes the field, and returns whether it is there.
static bool push_field(lua_State *L, int index, const char *key, int type) {
    lua_getfield(L, index, key);
    if (!lua_isnil(L, -1) && lua_type(L, -1) != type)
        luaL_error(L, "%s: expected a %s, got %s", key, lua_typename(L, type),
                   luaL_typename(L, -1));
    return !lua_isnil(L, -1);
}

const char *runtime_field_string(lua_State *L, int index, const char *key, const char *otherwise) {
    const char *text = push_field(L, index, key, LUA_TSTRING) ? lua_tostring(L, -1) : otherwise;
    lua_pop(L, 1);
    return text;
}

double runtime_field_number(lua_State *L, int index, const char *key, double otherwise) {
    double number = push_field(L, index, key, LUA_TNUMBER) ? lua_tonumber(L, -1) : otherwise;
    lua_pop(L, 1);
    return number;
}

bool runtime_field_boolean(lua_State *L, int index, const char *key, bool otherwise) {
    bool boolean = push_field(L, index, key, LUA_TBOOLEAN) ? lua_toboolean(L, -1) : otherwise;
    lua_pop(L, 1);
    return boolean;
}

void runtime_set_bytes(lua_State *L, const char *key, bytes text) {
    runtime_push_bytes(L, text);
    lua_setfield(L, -2, key);
}

void runtime_set_number(lua_State *L, const char *key, double number) {
    lua_pushnumber(L, number);
    lua_setfield(L, -2, key);
}

void runtime_set_boolean(lua_State *L, const char *key, bool boolean) {
    lua_pushboolean(L, boolean);
    lua_setfield(L, -2, key);
}

void runtime_set_histogram(lua_State *L, const char *key, const histogram *h) {
    lua_newtable(L);
    runtime_set_number(L, "sumSeconds", (double)h->sum_ns / 1e9);
    lua_newtable(L);
    lua_newtable(L);
    for (int bucket = 0; bucket < HISTOGRAM_BUCKETS; bucket++) {
        lua_pushnumber(L, (double)h->counts[bucket]);
        lua_rawseti(L, -3, bucket + 1);
        if (bucket < HISTOGRAM_BUCKETS - 1) {
            lua_pushnumber(L, (double)histogram_bound_ns(bucket) / 1e9);
            lua_rawseti(L, -2, bucket + 1);
        }
    }
    lua_setfield(L, -3, "bounds");
    lua_setfield(L, -2, "counts");
    lua_setfield(L, -2, key);
}
