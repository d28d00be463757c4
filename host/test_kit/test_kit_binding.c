// moonbean.native.test_kit
#include "base/clock.h"
#include "base/lock.h"
#include "base/memory.h"
#include "broker/broker.h"
#include "message/draft.h"
#include "pool/call/surroundings.h"
#include "runtime/marshal.h"
#include "runtime/runtime.h"

// The test's function runs on the asking listener's thread, while the test's own thread waits.
typedef struct {
    surroundings surroundings;
    broker *broker;
    lua_State *answerer; // a coroutine of the test's state, which holds that function
    ranked_lock lock;    // for the two flags
    pthread_cond_t changed;
    bool test_waits, answering;
} simulation;

static _Thread_local bool answering_here;

static int ask_function(lua_State *L) {
    marshal_decode(L, *(const bytes *)lua_touserdata(L, 2));
    lua_replace(L, 2);
    lua_call(L, 1, 2);
    if (lua_istable(L, 1))
        lua_pop(L, 1);
    else if (!lua_isstring(L, 2))
        lua_pushliteral(L, "the test gave no reply");
    marshal_encode(L);
    return 1;
}

static void answer(lua_State *L, bytes request, buffer *reply) {
    lua_pushcfunction(L, ask_function);
    lua_pushvalue(L, 1);
    lua_pushlightuserdata(L, &request);
    if (lua_pcall(L, 2, 1, 0) != 0) {
        lua_pushfstring(L, "the test's HTTP function failed: %s", lua_tostring(L, -1));
        marshal_encode(L);
    }
    buffer_append(reply, runtime_check_bytes(L, -1));
    lua_settop(L, 1);
}

static void on_request(surroundings *self, bytes request, buffer *reply) {
    simulation *s = CONTAINER_OF(self, simulation, surroundings);
    lock_take(&s->lock);
    while (!s->test_waits || s->answering)
        lock_wait(&s->changed, &s->lock);
    s->answering = answering_here = true;
    lock_drop(&s->lock);
    answer(s->answerer, request, reply);
    lock_take(&s->lock);
    s->answering = answering_here = false;
    pthread_cond_broadcast(&s->changed);
    lock_drop(&s->lock);
}

static void on_sleep(surroundings *self, int64_t duration_ms) {
    broker_advance(CONTAINER_OF(self, simulation, surroundings)->broker, duration_ms);
}

static void on_test_waits(surroundings *self, bool waits) {
    simulation *s = CONTAINER_OF(self, simulation, surroundings);
    if (answering_here)
        return;
    lock_take(&s->lock);
    s->test_waits = waits;
    pthread_cond_broadcast(&s->changed);
    while (s->answering)
        lock_wait(&s->changed, &s->lock);
    lock_drop(&s->lock);
}

static int simulate(lua_State *L) {
    broker *b = runtime_check_handle(L, 1);
    luaL_checktype(L, 2, LUA_TFUNCTION);
    broker_simulate(b);
    simulation *s = lua_newuserdata(L, sizeof *s);
    lua_newtable(L); // the userdata's environment keeps the coroutine alive
    *s = (simulation){{on_request, on_sleep, on_test_waits},
                      b,
                      lua_newthread(L),
                      .lock = RANKED_LOCK(LOCK_LEAF),
                      .changed = PTHREAD_COND_INITIALIZER};
    lua_rawseti(L, -2, 1);
    lua_setfenv(L, -2);
    lua_pushvalue(L, 2);
    lua_xmove(L, s->answerer, 1);
    return 1;
}

static int has_room(lua_State *L) {
    broker *b = runtime_check_handle(L, 1);
    luaL_checktype(L, 2, LUA_TTABLE);
    draft d = {0};
    fault f;
    draft_begin(&d);
    bool sound = true;
    for (lua_pushnil(L); sound && lua_next(L, 2); lua_pop(L, 1))
        if (lua_type(L, -2) == LUA_TSTRING && lua_isstring(L, -1))
            sound = draft_header(&d, runtime_check_bytes(L, -2), runtime_check_bytes(L, -1), &f);
    message *m = sound ? draft_finish(&d, BYTES(""), &f) : NULL;
    bool room = !m || broker_has_room(b, m);
    free(m);
    draft_free(&d);
    lua_pushboolean(L, room);
    return 1;
}

static int stop_clock(lua_State *L) {
    clock_stop(lua_toboolean(L, 1));
    return 0;
}

int luaopen_test_kit(lua_State *L) {
    static const luaL_Reg functions[] = {
        {"simulate", simulate}, {"has_room", has_room}, {"stop_clock", stop_clock}, {0}};
    luaL_newlib(L, functions);
    return 1;
}
