// What belongs to the process as a whole: its version, clocks, log, limits and supervisor.
#include "base/clock.h"
#include "base/limit.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/restart.h"
#include "runtime/runtime.h"

#include <malloc.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

// In the order of log_level, and then one that is above them all.
static const char *const levels[] = {"debug", "info", "warn", "error", "off", NULL};

static int process_monotonic_ms(lua_State *L) {
    lua_pushnumber(L, (double)clock_monotonic_ns() / NS_PER_MS);
    return 1;
}

static int process_wall_ms(lua_State *L) {
    lua_pushnumber(L, (double)clock_wall_ms());
    return 1;
}

static int process_configure_log(lua_State *L) {
    log_configure((log_level)luaL_checkoption(L, 1, NULL, levels), lua_toboolean(L, 2));
    return 0;
}

static int process_log(lua_State *L) {
    log_field fields[8];
    size_t count = 0;
    for (int at = 3; at < lua_gettop(L) && count < COUNT_OF(fields); at += 2) {
        bool literal = lua_type(L, at + 1) == LUA_TNUMBER;
        if (lua_toboolean(L, at + 1))
            fields[count++] =
                (log_field){runtime_check_bytes(L, at), runtime_check_bytes(L, at + 1), literal};
    }
    log_level level = (log_level)luaL_checkoption(L, 1, NULL, levels);
    log_write(level, runtime_check_bytes(L, 2), fields, count);
    return 0;
}

static void set_limit(lua_State *L, const char *key, size_t *limit) {
    *limit = (size_t)runtime_field_number(L, 1, key, (double)*limit);
}

static int process_set_limits(lua_State *L) {
    luaL_checktype(L, 1, LUA_TTABLE);
    set_limit(L, "body", &limits.body_bytes);
    set_limit(L, "headers", &limits.header_bytes);
    set_limit(L, "batch", &limits.batch_bytes);
    set_limit(L, "selector", &limits.selector_bytes);
    set_limit(L, "nesting", &limits.nesting);
    return 0;
}

static int process_become_host(lua_State *L) {
    (void)L;
    restart_prepare();
    struct rlimit descriptors;
    if (getrlimit(RLIMIT_NOFILE, &descriptors) == 0) {
        descriptors.rlim_cur = descriptors.rlim_max;
        setrlimit(RLIMIT_NOFILE, &descriptors);
    }
    return 0;
}

static int process_release_memory(lua_State *L) {
    lua_gc(L, LUA_GCCOLLECT, 0);
    malloc_trim(0);
    return 0;
}

// The protocol of sd_notify(3): one datagram to $NOTIFY_SOCKET, where @ means an abstract name.
static int process_notify(lua_State *L) {
    bytes state = runtime_check_bytes(L, 1);
    bytes path = bytes_of(getenv("NOTIFY_SOCKET"));
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    if (path.len == 0 || path.len > sizeof address.sun_path)
        return 0;
    memcpy(address.sun_path, path.ptr, path.len);
    if (address.sun_path[0] == '@')
        address.sun_path[0] = '\0';
    int supervisor = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (supervisor >= 0) {
        sendto(supervisor, state.ptr, state.len, 0, (struct sockaddr *)&address,
               (socklen_t)(offsetof(struct sockaddr_un, sun_path) + path.len));
        close(supervisor);
    }
    return 0;
}

int luaopen_process(lua_State *L) {
    static const luaL_Reg functions[] = {{"monotonic_ms", process_monotonic_ms},
                                         {"wall_ms", process_wall_ms},
                                         {"configure_log", process_configure_log},
                                         {"log", process_log},
                                         {"set_limits", process_set_limits},
                                         {"become_host", process_become_host},
                                         {"release_memory", process_release_memory},
                                         {"notify", process_notify},
                                         {0}};
    luaL_newlib(L, functions);
    runtime_set_bytes(L, "VERSION", BYTES(MOONBEAN_VERSION));
    return 1;
}
