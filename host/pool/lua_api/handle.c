#include "pool/lua_api/handle.h"

#define KIND_BITS 3
// Light userdata below 2^39 share one of LuaJIT's address segments, so pushing one never allocates.
#define NUMBER_MASK ((UINT64_C(1) << 36) - 1)
#define ERROR_TYPE "moonbean.Error"

static const char *const names[HANDLE_KINDS] = {
    [HANDLE_MESSAGE] = "message", [HANDLE_CTX] = "ctx",       [HANDLE_DB] = "ctx.db",
    [HANDLE_LOG] = "ctx.log",     [HANDLE_HTTP] = "ctx.http",
};

static uintptr_t numbered(uint64_t number, handle_kind kind) {
    return (number & NUMBER_MASK) << KIND_BITS | kind;
}

static uintptr_t handle_for(const instance *in, handle_kind kind) {
    return numbered(in->call_number, kind);
}

void handle_push(lua_State *L, const instance *in, handle_kind kind) {
    lua_pushlightuserdata(L, (void *)handle_for(in, kind));
}

// 0 for anything but a handle: a full userdata's address is aligned.
static handle_kind kind_of(uintptr_t handle) {
    unsigned kind = handle & ((1 << KIND_BITS) - 1);
    return kind < HANDLE_KINDS ? kind : 0;
}

static int refuse(lua_State *L, handle_kind wanted) {
    const char *name = names[wanted];
    if (kind_of((uintptr_t)lua_touserdata(L, 1)) != wanted)
        return luaL_error(L, "expected %s before a colon, as in %s:method(...)", name, name);
    return luaL_error(L, "%s is valid only during the call that it was passed to", name);
}

static size_t batch_index(const instance *in, uintptr_t handle) {
    return ((handle >> KIND_BITS) - in->call_number) & NUMBER_MASK;
}

static bool is_current(const instance *in, uintptr_t handle, handle_kind kind) {
    return handle == handle_for(in, kind) || (kind == HANDLE_MESSAGE && kind_of(handle) == kind &&
                                              batch_index(in, handle) < in->batch.count);
}

runner *handle_check(lua_State *L, handle_kind kind) {
    const instance *in = instance_of(L);
    if (!is_current(in, (uintptr_t)lua_touserdata(L, 1), kind))
        refuse(L, kind);
    return in->runner;
}

static size_t first_argument_index(lua_State *L, const instance *in) {
    return batch_index(in, (uintptr_t)lua_touserdata(L, 1));
}

delivery *handle_delivery(lua_State *L, const runner *r) {
    const instance *in = r->call.instance;
    return in->batch.count ? in->batch.items[first_argument_index(L, in)] : r->transaction.delivery;
}

void handle_push_batch(lua_State *L, const instance *in) {
    lua_createtable(L, (int)in->batch.count, 0);
    for (size_t i = 0; i < in->batch.count; i++) {
        lua_pushlightuserdata(L, (void *)numbered(in->call_number + i, HANDLE_MESSAGE));
        lua_rawseti(L, -2, (int)i + 1);
    }
}

// Each kind's members are in the upvalue of its number: methods as such, and fields by address.
static int push_member(lua_State *L) {
    uintptr_t handle = (uintptr_t)lua_touserdata(L, 1);
    handle_kind kind = kind_of(handle);
    if (!kind)
        return luaL_error(L, "attempt to index %s", handle ? "a userdata value" : "json.null");
    const instance *in = instance_of(L);
    if (!is_current(in, handle, kind))
        return refuse(L, kind);
    lua_pushvalue(L, 2);
    lua_rawget(L, lua_upvalueindex(kind));
    int type = lua_type(L, -1);
    if (type == LUA_TLIGHTUSERDATA) {
        const handle_member *member = lua_touserdata(L, -1);
        member->get(L, in->runner, member->detail);
    } else if (type == LUA_TNIL) {
        return luaL_error(L, "%s has no field '%s'", names[kind],
                          lua_isstring(L, 2) ? lua_tostring(L, 2) : luaL_typename(L, 2));
    }
    return 1;
}

static const char *name_first(lua_State *L) {
    uintptr_t handle = (uintptr_t)lua_touserdata(L, 1);
    return kind_of(handle) ? names[kind_of(handle)] : handle ? "userdata" : "null";
}

static int assign_to_handle(lua_State *L) {
    return luaL_error(L, "%s is read-only", name_first(L));
}

static int handle_to_text(lua_State *L) {
    lua_pushstring(L, name_first(L));
    return 1;
}

static int error_to_text(lua_State *L) {
    lua_getfield(L, 1, "message");
    return 1;
}

static int concatenate_error(lua_State *L) {
    for (int index = 1; index <= 2; index++)
        if (!luaL_callmeta(L, index, "__tostring"))
            lua_pushvalue(L, index);
    lua_concat(L, 2);
    return 1;
}

static int call_host(lua_State *L) {
    return fence_call_host(L, lua_tocfunction(L, lua_upvalueindex(1)));
}

void handle_push_function(lua_State *L, lua_CFunction function) {
    lua_pushcfunction(L, function);
    lua_pushcclosure(L, call_host, 1);
}

static int index_handle(lua_State *L) {
    return fence_call_host(L, push_member);
}

static void push_members(lua_State *L, const handle_member *members) {
    lua_newtable(L);
    for (int i = 0; members[i].name; i++) {
        if (members[i].method)
            handle_push_function(L, members[i].method);
        else
            lua_pushlightuserdata(L, (void *)&members[i]);
        lua_setfield(L, -2, members[i].name);
    }
}

// The cache's slots are the registry's entries under the smallest light userdata.
static void push_slot_key(lua_State *L, cache_slot slot) {
    lua_pushlightuserdata(L, (void *)((uintptr_t)slot << KIND_BITS));
}

static void empty_slot(lua_State *L, cache_slot slot) {
    push_slot_key(L, slot);
    lua_pushboolean(L, false);
    lua_rawset(L, LUA_REGISTRYINDEX);
}

void handle_install(lua_State *L, const handle_member *const members[HANDLE_KINDS]) {
    lua_pushlightuserdata(L, NULL);
    lua_newtable(L);
    for (handle_kind kind = 1; kind < HANDLE_KINDS; kind++)
        push_members(L, members[kind]);
    lua_pushcclosure(L, index_handle, HANDLE_KINDS - 1);
    lua_setfield(L, -2, "__index");
    luaL_setfuncs(
        L, (luaL_Reg[]){{"__newindex", assign_to_handle}, {"__tostring", handle_to_text}, {0}}, 0);
    lua_pushboolean(L, false);
    lua_setfield(L, -2, "__metatable");
    lua_setmetatable(L, -2);
    luaL_newmetatable(L, ERROR_TYPE);
    luaL_setfuncs(
        L, (luaL_Reg[]){{"__tostring", error_to_text}, {"__concat", concatenate_error}, {0}}, 0);
    lua_pop(L, 2);
}

// In a batch, such a slot holds a table of its messages' values.
static bool is_by_message(const runner *r, cache_slot slot) {
    return r->call.instance->batch.count && slot < CACHE_RETHROWN;
}

static bool push_slot(lua_State *L, const runner *r, cache_slot slot) {
    if (!(r->call.cached >> slot & 1))
        return false;
    push_slot_key(L, slot);
    lua_rawget(L, LUA_REGISTRYINDEX);
    return true;
}

static void fill_slot(lua_State *L, runner *r, cache_slot slot) {
    push_slot_key(L, slot);
    lua_pushvalue(L, -2);
    lua_rawset(L, LUA_REGISTRYINDEX);
    r->call.cached |= 1U << slot;
}

bool handle_push_cached(lua_State *L, const runner *r, cache_slot slot) {
    if (!push_slot(L, r, slot))
        return false;
    if (!is_by_message(r, slot))
        return true;
    lua_rawgeti(L, -1, (int)first_argument_index(L, r->call.instance) + 1);
    lua_remove(L, -2);
    bool found = !lua_isnil(L, -1);
    lua_pop(L, !found);
    return found;
}

void handle_cache(lua_State *L, runner *r, cache_slot slot) {
    if (!is_by_message(r, slot)) {
        fill_slot(L, r, slot);
        return;
    }
    if (!push_slot(L, r, slot)) {
        lua_createtable(L, (int)r->call.instance->batch.count, 0);
        fill_slot(L, r, slot);
    }
    lua_pushvalue(L, -2);
    lua_rawseti(L, -2, (int)first_argument_index(L, r->call.instance) + 1);
    lua_pop(L, 1);
}

bool handle_is_cached(lua_State *L, const runner *r, cache_slot slot, int index) {
    if (!handle_push_cached(L, r, slot))
        return false;
    bool same = lua_rawequal(L, -1, index);
    lua_pop(L, 1);
    return same;
}

void handle_clear_cache(lua_State *L, const runner *r) {
    for (cache_slot slot = 1; slot < CACHE_SLOTS; slot++)
        if (r->call.cached >> slot & 1)
            empty_slot(L, slot);
}

void handle_push_error(lua_State *L, const char *code, const char *text) {
    lua_createtable(L, 0, 2);
    lua_pushstring(L, code);
    lua_setfield(L, -2, "code");
    luaL_where(L, 1);
    lua_pushstring(L, text);
    lua_concat(L, 2);
    lua_setfield(L, -2, "message");
    luaL_setmetatable(L, ERROR_TYPE);
}

int handle_raise(lua_State *L, const char *code, const char *text) {
    handle_push_error(L, code, text);
    return lua_error(L);
}

bool handle_is_error(lua_State *L, int index, const char *code) {
    int top = lua_gettop(L);
    luaL_getmetatable(L, ERROR_TYPE);
    bool matches = lua_istable(L, index) && lua_getmetatable(L, index) && lua_rawequal(L, -1, -2);
    if (matches) {
        lua_getfield(L, index, "code");
        matches = lua_isstring(L, -1) && strcmp(lua_tostring(L, -1), code) == 0;
    }
    lua_settop(L, top);
    return matches;
}
