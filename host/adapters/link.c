#include "adapters/link.h"

#include "adapters/inbound.h"
#include "adapters/outbound.h"
#include "base/clock.h"
#include "base/decimal.h"
#include "base/lock.h"
#include "base/log.h"
#include "base/thread.h"

#include <errno.h>
#include <poll.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/eventfd.h>
#include <unistd.h>
#include <utlist.h>

#define FIRST_BACKOFF_MS 100
#define LAST_BACKOFF_MS 3000

static ranked_lock registry_lock = RANKED_LOCK(LOCK_LINKS);
static adapter_link *registry;

const char *link_text(const adapter_link *l, const char *name) {
    for (size_t i = 0; i < l->options.setting_count; i++)
        if (strcmp(l->options.settings[i].name, name) == 0)
            return l->options.settings[i].value;
    return NULL;
}

int64_t link_number(const adapter_link *l, const char *name) {
    double number;
    return decimal_read_double(bytes_of(link_text(l, name)), &number) ? (int64_t)number : 0;
}

bool link_halting(const adapter_link *l) {
    // What a forgetful system has sent would be lost with the session, so it is stored instead.
    return l->stopping || (l->paused && !l->options.driver->forgetful);
}

bool link_connected(const adapter_link *l) {
    return l->state == LINK_CONNECTED;
}

void link_hurry(adapter_link *l) {
    l->hurried = true;
}

void link_wake(adapter_link *l) {
    eventfd_write(l->wake_fd, 1);
}

void link_rearm(adapter_link *l) {
    eventfd_t count;
    eventfd_read(l->wake_fd, &count);
}

void link_wait(adapter_link *l, int fd, int timeout_ms) {
    struct pollfd watched[] = {{.fd = l->wake_fd, .events = POLLIN}, {.fd = fd, .events = POLLIN}};
    poll(watched, COUNT_OF(watched), timeout_ms);
}

static void enter(adapter_link *l, link_state state, const fault *trouble) {
    // Only this thread writes the state, so it may read it without the lock.
    if (state == l->state && (!trouble || strcmp(trouble->text, l->trouble.text) == 0))
        return;
    lock_take(&registry_lock);
    l->state = state;
    if (trouble)
        l->trouble = *trouble;
    lock_drop(&registry_lock);

    log_field fields[] = {
        {BYTES("connection"), bytes_of(l->options.connection), false},
        {BYTES("listener"), bytes_of(l->options.listener), false},
        {BYTES("error"), trouble ? bytes_of(trouble->text) : NO_BYTES, false},
    };
    if (state == LINK_CONNECTED)
        log_write(LOG_LEVEL_INFO, BYTES("connection is up"), fields, COUNT_OF(fields));
    else if (state == LINK_DISCONNECTED)
        log_write(LOG_LEVEL_WARN, BYTES("connection is down"), fields, COUNT_OF(fields));
}

void link_report(adapter_link *l, const fault *trouble) {
    if (trouble && l->state != LINK_DISCONNECTED)
        l->counters.failures++;
    enter(l, trouble ? LINK_DISCONNECTED : LINK_CONNECTED, trouble);
}

void link_lose(adapter_link *l, uint64_t count, const char *format, ...) {
    fault why = {.code = FAULT_NOT_FOUND};
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(why.text, sizeof why.text, format, arguments);
    va_end(arguments);
    lock_take(&registry_lock);
    l->counters.lost += count;
    l->last_loss = why;
    lock_drop(&registry_lock);

    char digits[DECIMAL_SIZE];
    log_field fields[] = {
        {BYTES("connection"), bytes_of(l->options.connection), false},
        {BYTES("listener"), bytes_of(l->options.listener), false},
        {BYTES("count"), decimal_write_digits(count, digits), true},
        {BYTES("reason"), bytes_of(why.text), false},
    };
    log_write(LOG_LEVEL_ERROR, BYTES("messages were lost"), fields, COUNT_OF(fields));
}

static bool run_session(adapter_link *l, fault *f) {
    const driver *d = l->options.driver;
    void *session = d->open(l, f);
    if (!session)
        return false;
    if (!d->reports)
        link_report(l, NULL);
    bool ok = l->in ? inbound_run(l->in, session, f) : outbound_run(l->out, session, f);
    d->close(session);
    return ok;
}

static void back_off(adapter_link *l, int duration_ms) {
    int64_t until_ns = clock_monotonic_ns() + duration_ms * NS_PER_MS;
    for (int64_t left_ms = duration_ms; left_ms > 0;
         left_ms = (until_ns - clock_monotonic_ns()) / NS_PER_MS) {
        link_rearm(l);
        if (link_halting(l))
            return;
        link_wait(l, -1, (int)left_ms);
    }
}

static void *run(void *argument) {
    adapter_link *l = argument;
    int backoff_ms = FIRST_BACKOFF_MS;
    for (;;) {
        link_rearm(l);
        if (link_halting(l)) {
            bool empty = !l->in || inbound_abandon(l->in);
            if (empty && l->stopping)
                return NULL;
            enter(l, LINK_PAUSED, NULL);
            link_wait(l, -1, empty ? -1 : INBOUND_TICK_MS);
            continue;
        }
        if (l->state == LINK_PAUSED)
            enter(l, LINK_CONNECTING, NULL);
        fault f;
        int64_t start_ns = clock_monotonic_ns();
        if (!run_session(l, &f))
            link_report(l, &f);
        if (l->hurried || l->state != LINK_DISCONNECTED ||
            clock_monotonic_ns() - start_ns > LAST_BACKOFF_MS * NS_PER_MS)
            backoff_ms = FIRST_BACKOFF_MS;
        l->hurried = false;
        back_off(l, backoff_ms);
        backoff_ms = backoff_ms * 2 < LAST_BACKOFF_MS ? backoff_ms * 2 : LAST_BACKOFF_MS;
    }
}

static const char *copy_text(const char *text) {
    return memory_text(bytes_of(text));
}

static link_options copy_options(const link_options *from) {
    link_options to = *from;
    to.connection = copy_text(from->connection);
    to.listener = copy_text(from->listener);
    to.destination = copy_text(from->destination);
    to.selector = copy_text(from->selector);
    to.settings = memory_alloc((from->setting_count + 1) * sizeof(link_setting));
    for (size_t i = 0; i < from->setting_count; i++)
        to.settings[i] =
            (link_setting){copy_text(from->settings[i].name), copy_text(from->settings[i].value)};
    return to;
}

static void destroy(adapter_link *l) {
    if (l->in)
        inbound_close(l->in);
    if (l->out)
        outbound_close(l->out);
    if (l->wake_fd >= 0)
        close(l->wake_fd);
    for (size_t i = 0; i < l->options.setting_count; i++) {
        free((char *)l->options.settings[i].name);
        free((char *)l->options.settings[i].value);
    }
    free(l->options.settings);
    free((char *)l->options.connection);
    free((char *)l->options.listener);
    free((char *)l->options.destination);
    free((char *)l->options.selector);
    free(l);
}

static int compare(const adapter_link *a, const adapter_link *b) {
    int order = strcmp(a->options.connection, b->options.connection);
    return order ? order
                 : strcmp(a->in ? a->options.listener : "", b->in ? b->options.listener : "");
}

adapter_link *link_start(broker *b, const link_options *options, bool paused, fault *f) {
    adapter_link *l = NEW(adapter_link);
    l->options = copy_options(options);
    l->broker = b;
    l->paused = paused;
    l->wake_fd = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
    if (l->wake_fd < 0)
        fault_set(f, FAULT_SYSTEM, "cannot start a link: %s", strerror(errno));
    else if (options->listener)
        l->in = inbound_open(l, f);
    else
        l->out = outbound_open(l, f);
    if (!(l->in || l->out) || !thread_start(THREAD_ADAPTER, run, l, &l->thread, f)) {
        destroy(l);
        return NULL;
    }
    lock_take(&registry_lock);
    LL_INSERT_INORDER(registry, l, compare);
    lock_drop(&registry_lock);
    return l;
}

void link_quiesce(adapter_link *l) {
    l->stopping = true;
    link_wake(l);
}

void link_stop(adapter_link *l) {
    link_quiesce(l);
    pthread_join(l->thread, NULL);
    lock_take(&registry_lock);
    LL_DELETE(registry, l);
    lock_drop(&registry_lock);
    destroy(l);
}

void link_pause(const char *listener, bool paused) {
    lock_take(&registry_lock);
    for (adapter_link *l = registry; l; l = l->next) {
        if (l->in && strcmp(l->options.listener, listener) == 0) {
            l->paused = paused;
            link_wake(l);
        }
    }
    lock_drop(&registry_lock);
}

void link_each(void (*visit)(void *user, const adapter_link *l, link_state, const char *trouble),
               void *user) {
    lock_take(&registry_lock);
    for (const adapter_link *l = registry; l; l = l->next)
        visit(user, l, l->state, l->state == LINK_DISCONNECTED ? l->trouble.text : NULL);
    lock_drop(&registry_lock);
}
