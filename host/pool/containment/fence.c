#include "pool/containment/fence.h"

#include <dlfcn.h>
#include <errno.h>
#include <gnu/libc-version.h>
#include <lauxlib.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

// Ignored by default, so one that is pending across a restart does no harm.
#define FENCE_SIGNAL SIGURG
#define ALLOWANCE_SECONDS 1
#define SAMPLE_NS 1000000
// A thread that is never found outside the C library only naps, since it may hold a lock there.
#define SAMPLES_BEFORE_NAPPING 50
#define NAP_MS 500

// Shared with the signal handler.
static _Thread_local fence *volatile entered;
static _Thread_local volatile sig_atomic_t host_depth, is_cut_off, has_timer, samples;
static _Thread_local timer_t timer;

static void *object_at(void *address) {
    struct dl_find_object found;
    return _dl_find_object(address, &found) == 0 ? found.dlfo_map_start : NULL;
}

static bool is_in_c_library(const ucontext_t *context) {
#ifdef __aarch64__
    void *object = object_at((void *)context->uc_mcontext.pc);
#else
    void *object = object_at((void *)context->uc_mcontext.gregs[REG_RIP]);
#endif
    return object == object_at((void *)gnu_get_libc_version) || object == object_at((void *)malloc);
}

static void limit_processor_time(void) {
    struct sigevent event = {.sigev_notify = SIGEV_THREAD_ID, .sigev_signo = FENCE_SIGNAL};
    event._sigev_un._tid = gettid();
    has_timer = timer_create(CLOCK_THREAD_CPUTIME_ID, &event, &timer) == 0;
    if (has_timer)
        timer_settime(timer, 0, &(struct itimerspec){{0, SAMPLE_NS}, {ALLOWANCE_SECONDS, 0}}, NULL);
}

static void suspend(const ucontext_t *context) {
    while (!is_in_c_library(context))
        pause();
    if (samples < SAMPLES_BEFORE_NAPPING)
        samples++;
    else
        poll(NULL, 0, NAP_MS);
}

static void on_signal(int number, siginfo_t *info, void *context) {
    (void)number;
    int saved_errno = errno;
    fence *f = entered;
    if (is_cut_off && info->si_code == SI_TIMER) {
        suspend(context);
    } else if (f && f->wanted && host_depth == 0) {
        entered = NULL;
        is_cut_off = true;
        f->cut_off(f);
        limit_processor_time();
        f->closed = true;
    }
    errno = saved_errno;
}

static void catch_signal(void) {
    struct sigaction action = {.sa_sigaction = on_signal, .sa_flags = SA_SIGINFO | SA_ONSTACK};
    sigaction(FENCE_SIGNAL, &action, NULL);
}

// A thread inherits the mask of whichever started it, and the network thread blocks all.
void fence_begin_thread(void) {
    static pthread_once_t caught = PTHREAD_ONCE_INIT;
    pthread_once(&caught, catch_signal);
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, FENCE_SIGNAL);
    pthread_sigmask(SIG_UNBLOCK, &signals, NULL);
}

void fence_signal(const fence *f) {
    pthread_kill(f->thread, FENCE_SIGNAL);
}

void fence_enter(fence *f) {
    atomic_signal_fence(memory_order_seq_cst);
    entered = f;
}

bool fence_leave(void) {
    entered = NULL;
    atomic_signal_fence(memory_order_seq_cst);
    return is_cut_off;
}

void fence_end_thread(void) {
    if (has_timer)
        timer_delete(timer);
}

bool fence_enter_host(void) {
    host_depth++;
    atomic_signal_fence(memory_order_seq_cst);
    return !is_cut_off;
}

void fence_leave_host(void) {
    atomic_signal_fence(memory_order_seq_cst);
    host_depth--;
}

static void leave_scope(const bool *unused) {
    (void)unused;
    fence_leave_host();
}

// This file is compiled with -fexceptions, so that a Lua error runs the cleanup too. Inlining
// it into another file would lose that.
__attribute__((noinline)) int fence_call_host(lua_State *L, lua_CFunction function) {
    __attribute__((cleanup(leave_scope))) bool open = fence_enter_host();
    return open ? function(L) : luaL_error(L, "the call has been abandoned");
}
