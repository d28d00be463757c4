#include "net/loop.h"

#include "base/lock.h"
#include "base/thread.h"

#include <errno.h>
#include <semaphore.h>
#include <signal.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>
#include <utlist.h>

static struct {
    ranked_lock holding; // protects `holders`, and the starting and stopping of the rest
    unsigned holders;
    pthread_t thread;
    struct event_base *base;
    struct event *wake;
    int wake_fd;

    ranked_lock posting; // protects the rest, and the links of every task
    loop_task *tasks;
    size_t task_count;
    bool signalled; // the thread will look at `tasks` again without being woken
} loop = {.holding = RANKED_LOCK(LOCK_LOOP_HOLDERS), .posting = RANKED_LOCK(LOCK_LEAF)};

static void withdraw(loop_task *task) {
    DL_DELETE(loop.tasks, task);
    task->prev = NULL;
    loop.task_count--;
}

// The event is edge-triggered, so each write wakes the thread and nothing needs to be read.
static void run_tasks(evutil_socket_t fd, short what, void *unused) {
    (void)what, (void)unused;
    lock_take(&loop.posting);
    // Each task may post one more before the sockets get their turn.
    for (size_t budget = 2 * loop.task_count; budget && loop.tasks; budget--) {
        loop_task *task = loop.tasks;
        withdraw(task);
        lock_drop(&loop.posting);
        task->run(task);
        lock_take(&loop.posting);
    }
    bool more = loop.signalled = loop.tasks != NULL;
    lock_drop(&loop.posting);
    if (more)
        eventfd_write(fd, 1);
}

void loop_post(loop_task *task) {
    lock_take(&loop.posting);
    if (!task->prev) {
        DL_APPEND(loop.tasks, task);
        loop.task_count++;
    }
    bool asleep = !loop.signalled;
    loop.signalled = true;
    lock_drop(&loop.posting);
    if (asleep)
        eventfd_write(loop.wake_fd, 1);
}

void loop_cancel(loop_task *task) {
    lock_take(&loop.posting);
    if (task->prev)
        withdraw(task);
    lock_drop(&loop.posting);
}

typedef struct {
    loop_task task;
    void (*function)(void *);
    void *argument;
    sem_t done;
} call;

static void run_call(loop_task *task) {
    call *c = (call *)task;
    c->function(c->argument);
    sem_post(&c->done);
}

void loop_call(void (*function)(void *), void *argument) {
    call c = {.task.run = run_call, .function = function, .argument = argument};
    sem_init(&c.done, 0, 0);
    loop_post(&c.task);
    while (sem_wait(&c.done) != 0) {
    }
    sem_destroy(&c.done);
}

static void *serve(void *unused) {
    event_base_dispatch(loop.base);
    return unused;
}

static void free_parts(void) {
    if (loop.wake)
        event_free(loop.wake);
    if (loop.base)
        event_base_free(loop.base);
    if (loop.wake_fd >= 0)
        close(loop.wake_fd);
    loop.wake = NULL;
    loop.base = NULL;
}

static bool start(fault *f) {
    loop.signalled = false;
    loop.wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    struct event_config *config = event_config_new();
    event_config_require_features(config, EV_FEATURE_ET);
    event_config_set_flag(config, EVENT_BASE_FLAG_NOLOCK | EVENT_BASE_FLAG_IGNORE_ENV);
    loop.base = event_base_new_with_config(config);
    event_config_free(config);
    if (loop.wake_fd < 0 || !loop.base)
        return fault_set(f, FAULT_SYSTEM, "cannot start the network thread: %s", strerror(errno));
    loop.wake = event_new(loop.base, loop.wake_fd, EV_READ | EV_PERSIST | EV_ET, run_tasks, NULL);
    event_add(loop.wake, NULL);
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    bool started = thread_start(THREAD_NETWORK, serve, NULL, &loop.thread, f);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return started;
}

bool loop_hold(fault *f) {
    lock_take(&loop.holding);
    bool held = loop.holders || start(f);
    if (held)
        loop.holders++;
    else
        free_parts();
    lock_drop(&loop.holding);
    return held;
}

static void stop(void *base) {
    event_base_loopbreak(base);
}

void loop_release(void) {
    lock_take(&loop.holding);
    if (--loop.holders == 0) {
        loop_call(stop, loop.base);
        pthread_join(loop.thread, NULL);
        // A poster writes outside the lock, so only this read orders its write before the close.
        eventfd_read(loop.wake_fd, &(eventfd_t){0});
        free_parts();
    }
    lock_drop(&loop.holding);
}

struct event_base *loop_base(void) {
    return loop.base;
}

void loop_arm(struct event *timer, int64_t delay_ms) {
    delay_ms = delay_ms > 0 ? delay_ms : 0;
    event_add(timer, &(struct timeval){delay_ms / 1000, delay_ms % 1000 * 1000});
}
