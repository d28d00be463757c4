// What the main thread waits for: signals, changes to directories, and readable descriptors.
#include "base/memory.h"
#include "runtime/runtime.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <sys/inotify.h>
#include <sys/signalfd.h>
#include <unistd.h>

static int push_descriptor(lua_State *L, int descriptor, const char *maker) {
    if (descriptor < 0)
        return luaL_fileresult(L, false, maker);
    lua_pushinteger(L, descriptor);
    return 1;
}

// A blocked signal is queued even for PID 1, where one with no handler would be discarded.
static int events_catch_signals(lua_State *L) {
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGHUP);
    sigaddset(&signals, SIGINT);
    sigaddset(&signals, SIGTERM);
    pthread_sigmask(SIG_BLOCK, &signals, NULL);
    return push_descriptor(L, signalfd(-1, &signals, SFD_NONBLOCK | SFD_CLOEXEC), "signalfd");
}

static int events_take_signals(lua_State *L) {
    int descriptor = luaL_checkint(L, 1);
    lua_newtable(L);
    struct signalfd_siginfo caught;
    while (read(descriptor, &caught, sizeof caught) == sizeof caught)
        runtime_set_boolean(L, sigabbrev_np((int)caught.ssi_signo), true);
    return 1;
}

static void exit_at_once(int number) {
    _exit(128 + number);
}

static int events_exit_on_interrupt(lua_State *L) {
    (void)L;
    sigset_t interrupt;
    sigemptyset(&interrupt);
    sigaddset(&interrupt, SIGINT);
    signal(SIGINT, exit_at_once);
    pthread_sigmask(SIG_UNBLOCK, &interrupt, NULL);
    return 0;
}

static int events_open_watcher(lua_State *L) {
    return push_descriptor(L, inotify_init1(IN_NONBLOCK | IN_CLOEXEC), "inotify");
}

// Not IN_MODIFY, which a database or a log in the same directory would raise all the time.
static int events_watch(lua_State *L) {
    const char *path = luaL_checkstring(L, 2);
    uint32_t changes = IN_CLOSE_WRITE | IN_CREATE | IN_DELETE | IN_MOVE | IN_ATTRIB | IN_MOVE_SELF;
    return luaL_fileresult(L, inotify_add_watch(luaL_checkint(L, 1), path, changes) >= 0, path);
}

static int events_wait(lua_State *L) {
    struct pollfd descriptors[4];
    int count = lua_gettop(L) - 1;
    if (count < 0 || count > (int)COUNT_OF(descriptors))
        return luaL_argerror(L, 2, "too many descriptors");
    for (int i = 0; i < count; i++)
        descriptors[i] = (struct pollfd){.fd = luaL_optint(L, i + 2, -1), .events = POLLIN};
    if (poll(descriptors, (nfds_t)count, luaL_optint(L, 1, -1)) < 0 && errno != EINTR)
        return luaL_error(L, "poll: %s", strerror(errno));
    for (int i = 0; i < count; i++)
        lua_pushboolean(L, descriptors[i].revents != 0);
    return count;
}

int luaopen_events(lua_State *L) {
    static const luaL_Reg functions[] = {{"catch_signals", events_catch_signals},
                                         {"take_signals", events_take_signals},
                                         {"exit_on_interrupt", events_exit_on_interrupt},
                                         {"open_watcher", events_open_watcher},
                                         {"watch", events_watch},
                                         {"wait", events_wait},
                                         {0}};
    luaL_newlib(L, functions);
    return 1;
}
