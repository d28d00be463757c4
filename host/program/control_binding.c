// Carries requests to the main thread.
#include "base/lock.h"
#include "modules/scratch.h"
#include "runtime/marshal.h"
#include "runtime/runtime.h"

#include <sys/eventfd.h>

typedef struct {
    bytes request;
    buffer *reply;
    bool answered;
} call;

// The mutex protects everything here, and the calls that wait.
static ranked_lock mutex = RANKED_LOCK(LOCK_LEAF);
static pthread_cond_t progress = PTHREAD_COND_INITIALIZER;
static call *current;
static bool closed;
static int doorbell = -1;
static buffer snapshot;

static int push_decoded(lua_State *L, buffer *scratch) {
    marshal_decode(L, buffer_bytes(scratch));
    buffer_free(scratch);
    return 1;
}

static int control_call(lua_State *L) {
    luaL_checktype(L, 1, LUA_TTABLE);
    lua_settop(L, 1);
    call mine = {.request = marshal_encode(L)};
    mine.reply = scratch_push(L);
    lock_take(&mutex);
    while (current && !closed)
        lock_wait(&progress, &mutex);
    if (!closed) {
        current = &mine;
        eventfd_write(doorbell, 1);
        while (!mine.answered && !closed)
            lock_wait(&progress, &mutex);
        current = NULL;
        pthread_cond_broadcast(&progress);
    }
    lock_drop(&mutex);
    if (mine.answered)
        return push_decoded(L, mine.reply);
    lua_newtable(L);
    runtime_set_bytes(L, "error", BYTES("the host is stopping"));
    runtime_set_bytes(L, "code", bytes_of(fault_name(FAULT_UNAVAILABLE)));
    return 1;
}

static int control_serve(lua_State *L) {
    luaL_checktype(L, 1, LUA_TFUNCTION);
    lua_settop(L, 1);
    eventfd_t rings;
    lock_take(&mutex);
    eventfd_read(doorbell, &rings);
    call *waiting = current && !current->answered ? current : NULL;
    lock_drop(&mutex);
    if (!waiting)
        return 0;
    // Its caller stays until this thread answers or closes.
    marshal_decode(L, waiting->request);
    lua_call(L, 1, 1);
    bytes reply = marshal_encode(L);
    lock_take(&mutex);
    buffer_append(waiting->reply, reply);
    waiting->answered = true;
    pthread_cond_broadcast(&progress);
    lock_drop(&mutex);
    return 0;
}

static int control_descriptor(lua_State *L) {
    lock_take(&mutex);
    if (doorbell < 0)
        doorbell = eventfd(1, EFD_NONBLOCK | EFD_CLOEXEC);
    int descriptor = doorbell;
    lock_drop(&mutex);
    if (descriptor < 0)
        return luaL_error(L, "cannot make an eventfd");
    lua_pushinteger(L, descriptor);
    return 1;
}

static int control_close(lua_State *L) {
    (void)L;
    lock_take(&mutex);
    closed = true;
    pthread_cond_broadcast(&progress);
    lock_drop(&mutex);
    return 0;
}

static int control_publish(lua_State *L) {
    luaL_checktype(L, 1, LUA_TTABLE);
    lua_settop(L, 1);
    bytes encoded = marshal_encode(L);
    lock_take(&mutex);
    snapshot.len = 0;
    buffer_append(&snapshot, encoded);
    lock_drop(&mutex);
    return 0;
}

static int control_snapshot(lua_State *L) {
    buffer *copy = scratch_push(L);
    lock_take(&mutex);
    buffer_append(copy, buffer_bytes(&snapshot));
    lock_drop(&mutex);
    return push_decoded(L, copy);
}

int luaopen_control(lua_State *L) {
    static const luaL_Reg functions[] = {{"call", control_call},
                                         {"serve", control_serve},
                                         {"descriptor", control_descriptor},
                                         {"close", control_close},
                                         {"publish", control_publish},
                                         {"snapshot", control_snapshot},
                                         {0}};
    luaL_newlib(L, functions);
    return 1;
}
