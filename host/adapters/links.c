#include "adapters/links.h"

#include "adapters/inbound.h"
#include "adapters/outbound.h"
#include "base/clock.h"
#include "base/thread.h"

#include <errno.h>
#include <sys/eventfd.h>
#include <unistd.h>
#include <utlist.h>

#define FIRST_BACKOFF_MS 100
#define LAST_BACKOFF_MS 3000
#define IDLE_MS 1000

static adapter_link *registry; // under link_lock

static bool serve_alone(adapter_link *l, void *session, fault *f) {
    for (;;) {
        link_rearm(l);
        if (link_halting(l))
            return true;
        if (!l->options.driver->pump(session, NULL, IDLE_MS, f))
            return false;
    }
}

static bool serve_session(adapter_link *l, fault *f) {
    const driver *d = l->options.driver;
    void *session = d->open(l, f);
    if (!session)
        return false;
    if (!d->reports)
        link_report(l, NULL);
    bool ok = l->in    ? inbound_serve(l->in, session, f)
              : l->out ? outbound_serve(l->out, session, f)
                       : serve_alone(l, session, f);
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

static void *serve(void *argument) {
    adapter_link *l = argument;
    int backoff_ms = FIRST_BACKOFF_MS;
    for (;;) {
        link_rearm(l);
        if (link_halting(l)) {
            bool empty = !l->in || inbound_abandon(l->in);
            if (empty && l->stopping)
                return NULL;
            link_enter(l, LINK_PAUSED, NULL);
            link_wait(l, -1, empty ? -1 : INBOUND_TICK_MS);
            continue;
        }
        if (l->state == LINK_PAUSED)
            link_enter(l, LINK_CONNECTING, NULL);
        fault f;
        int64_t start_ns = clock_monotonic_ns();
        if (!serve_session(l, &f))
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
    order = order ? order : (int)a->options.role - (int)b->options.role;
    return order ? order
                 : strcmp(a->in ? a->options.listener : "", b->in ? b->options.listener : "");
}

adapter_link *links_start(broker *b, const link_options *options, bool paused, fault *f) {
    adapter_link *l = NEW(adapter_link);
    l->options = copy_options(options);
    l->broker = b;
    l->paused = paused;
    l->wake_fd = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
    if (l->wake_fd < 0)
        fault_set(f, FAULT_SYSTEM, "cannot start a link: %s", strerror(errno));
    else if (options->listener)
        l->in = inbound_open(l, f);
    else if (options->role != LINK_KEEPER)
        l->out = outbound_open(l, f);
    bool opened = l->in || l->out || (options->role == LINK_KEEPER && l->wake_fd >= 0);
    if (!opened || !thread_start(THREAD_ADAPTER, serve, l, &l->thread, f)) {
        destroy(l);
        return NULL;
    }
    lock_take(&link_lock);
    LL_INSERT_INORDER(registry, l, compare);
    lock_drop(&link_lock);
    return l;
}

void links_quiesce(adapter_link *l) {
    l->stopping = true;
    link_wake(l);
}

void links_stop(adapter_link *l) {
    links_quiesce(l);
    pthread_join(l->thread, NULL);
    lock_take(&link_lock);
    LL_DELETE(registry, l);
    lock_drop(&link_lock);
    destroy(l);
}

void links_pause(const char *listener, bool paused) {
    lock_take(&link_lock);
    for (adapter_link *l = registry; l; l = l->next) {
        if (l->in && strcmp(l->options.listener, listener) == 0) {
            l->paused = paused;
            link_wake(l);
        }
    }
    lock_drop(&link_lock);
}

void links_each(void (*visit)(void *user, const adapter_link *l, link_state, const char *trouble),
                void *user) {
    lock_take(&link_lock);
    for (const adapter_link *l = registry; l; l = l->next)
        visit(user, l, l->state, l->state == LINK_DISCONNECTED ? l->trouble.text : NULL);
    lock_drop(&link_lock);
}
