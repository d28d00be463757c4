#include "net/loop.h"

#include <errno.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>
#include <utlist.h>

static struct {
    pthread_mutex_t holding; // protects `holders`, and the starting and stopping of the rest
    unsigned holders;
    pthread_t thread;
    struct event_base *base;
    struct event *wake;
    int wake_fd;

    pthread_mutex_t posting; // protects the rest, and the links of every task
    loop_task *tasks;
    size_t task_count;
    bool signalled; // the thread will look at `tasks` again without being woken
} loop = {.holding = PTHREAD_MUTEX_INITIALIZER, .posting = PTHREAD_MUTEX_INITIALIZER};

static void withdraw(loop_task *task) {
    DL_DELETE(loop.tasks, task);
    task->prev = NULL;
    loop.task_count--;
}

// The event is edge-triggered, so each write wakes the thread and nothing needs to be read.
static void run_tasks(evutil_socket_t fd, short what, void *unused) {
    (void)what, (void)unused;
    pthread_mutex_lock(&loop.posting);
    // Each task may post one more before the sockets get their turn.
    for (size_t budget = 2 * loop.task_count; budget && loop.tasks; budget--) {
        loop_task *task = loop.tasks;
        withdraw(task);
        pthread_mutex_unlock(&loop.posting);
        task->run(task);
        pthread_mutex_lock(&loop.posting);
    }
    bool more = loop.signalled = loop.tasks != NULL;
    pthread_mutex_unlock(&loop.posting);
    if (more)
        eventfd_write(fd, 1);
}

void loop_post(loop_task *task) {
    pthread_mutex_lock(&loop.posting);
    if (!task->prev) {
        DL_APPEND(loop.tasks, task);
        loop.task_count++;
    }
    bool asleep = !loop.signalled;
    loop.signalled = true;
    pthread_mutex_unlock(&loop.posting);
    if (asleep)
        eventfd_write(loop.wake_fd, 1);
}

void loop_cancel(loop_task *task) {
    pthread_mutex_lock(&loop.posting);
    if (task->prev)
        withdraw(task);
    pthread_mutex_unlock(&loop.posting);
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
    pthread_setname_np(pthread_self(), "network");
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

// Returns an error number.
static int start(void) {
    loop.signalled = false;
    loop.wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    struct event_config *config = event_config_new();
    event_config_require_features(config, EV_FEATURE_ET);
    event_config_set_flag(config, EVENT_BASE_FLAG_NOLOCK | EVENT_BASE_FLAG_IGNORE_ENV);
    loop.base = event_base_new_with_config(config);
    event_config_free(config);
    if (loop.wake_fd < 0 || !loop.base)
        return errno;
    loop.wake = event_new(loop.base, loop.wake_fd, EV_READ | EV_PERSIST | EV_ET, run_tasks, NULL);
    event_add(loop.wake, NULL);
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(&loop.thread, NULL, serve, NULL);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return error;
}

bool loop_hold(fault *f) {
    pthread_mutex_lock(&loop.holding);
    int error = loop.holders ? 0 : start();
    if (error)
        free_parts();
    else
        loop.holders++;
    pthread_mutex_unlock(&loop.holding);
    return !error ||
           fault_set(f, FAULT_SYSTEM, "cannot start the network thread: %s", strerror(error));
}

static void stop(void *base) {
    event_base_loopbreak(base);
}

void loop_release(void) {
    pthread_mutex_lock(&loop.holding);
    if (--loop.holders == 0) {
        loop_call(stop, loop.base);
        pthread_join(loop.thread, NULL);
        // A poster writes outside the lock, so only this read orders its write before the close.
        eventfd_read(loop.wake_fd, &(eventfd_t){0});
        free_parts();
    }
    pthread_mutex_unlock(&loop.holding);
}

struct event_base *loop_base(void) {
    return loop.base;
}

void loop_arm(struct event *timer, int64_t delay_ms) {
    delay_ms = delay_ms > 0 ? delay_ms : 0;
    event_add(timer, &(struct timeval){delay_ms / 1000, delay_ms % 1000 * 1000});
}
