// How a call's `message` and `ctx` appear in Lua. Each is a light userdata that holds no address,
// only its kind and the number of its call: it costs no allocation, and one that is kept beyond its
// call is recognised. Unless it says otherwise, each function here can raise.
#pragma once

#include "pool/call/runner.h"

#include <lauxlib.h>

// json.null is the light userdata of kind 0.
typedef enum {
    HANDLE_MESSAGE = 1,
    HANDLE_CTX,
    HANDLE_DB,
    HANDLE_LOG,
    HANDLE_HTTP,
    HANDLE_KINDS,
} handle_kind;

// A method, or a field that `get` pushes when it is read. A list ends with one that has no name.
typedef struct {
    const char *name;
    lua_CFunction method;
    void (*get)(lua_State *L, runner *r, int detail);
    int detail;
} handle_member;

// Values that are made once per call. Those before CACHE_RETHROWN are made once for each message,
// and belong to the one that is the first argument.
typedef enum {
    CACHE_BODY = 1,
    CACHE_PROPERTIES,
    CACHE_RETHROWN,
    CACHE_STEPS,
    CACHE_SLOTS
} cache_slot;

#define JSON_ERROR_CODE "INVALID_JSON"

void handle_install(lua_State *L, const handle_member *const members[HANDLE_KINDS]);
// Pushes a function that uses the runner or the script, behind the fence.
void handle_push_function(lua_State *L, lua_CFunction function);
// Does not raise.
void handle_push(lua_State *L, const instance *in, handle_kind kind);
// The runner of the call that a method's first argument belongs to.
runner *handle_check(lua_State *L, handle_kind kind);
// The delivery that the first argument stands for, once it has been checked.
delivery *handle_delivery(lua_State *L, const runner *r);
// Pushes a list of the instance's batch.
void handle_push_batch(lua_State *L, const instance *in);

// Pushes the slot's value if this call has filled it.
bool handle_push_cached(lua_State *L, const runner *r, cache_slot slot);
// Fills the slot with the value on top of the stack, which stays there.
void handle_cache(lua_State *L, runner *r, cache_slot slot);
bool handle_is_cached(lua_State *L, const runner *r, cache_slot slot, int index);
// Does not raise.
void handle_clear_cache(lua_State *L, const runner *r);

// A table with `code` and `message`, which prints and concatenates as that message.
void handle_push_error(lua_State *L, const char *code, const char *text);
int handle_raise(lua_State *L, const char *code, const char *text);
bool handle_is_error(lua_State *L, int index, const char *code);
