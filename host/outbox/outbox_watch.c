// inotify reports a write to the WAL before its commit is synced and visible, so an event starts a
// spell of polling. The watch fires once, and rests before it is set again, so that a busy host
// does not pay for an event on each write.
#include "outbox/outbox_watch.h"

#include "base/clock.h"
#include "base/memory.h"

#include <errno.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/inotify.h>
#include <unistd.h>

#define POLL_MS 4
#define REST_MS 100
// Longer than any healthy fsync.
#define SPELL_MS 400

struct outbox_watch {
    char *wal_path;
    int events, cancellation;
    bool armed;
    int64_t changed_ns; // when `armed` last changed
};

outbox_watch *outbox_watch_open(const char *wal_path, fault *f) {
    int cancellation = eventfd(0, EFD_CLOEXEC);
    if (cancellation < 0) {
        fault_set(f, FAULT_SYSTEM, "cannot start the outbox: %s", strerror(errno));
        return NULL;
    }
    outbox_watch *w = NEW(outbox_watch);
    w->wal_path = memory_text(bytes_of(wal_path));
    w->cancellation = cancellation;
    // Past the system's limit on watches it never arms, and the spell never ends.
    w->events = inotify_init1(IN_NONBLOCK | IN_CLOEXEC);
    return w;
}

void outbox_watch_close(outbox_watch *w) {
    if (!w)
        return;
    if (w->events >= 0)
        close(w->events);
    close(w->cancellation);
    free(w->wal_path);
    free(w);
}

void outbox_watch_wait(outbox_watch *w, int longest_ms) {
    int64_t now_ns = clock_monotonic_ns();
    if (!w->armed && now_ns - w->changed_ns >= REST_MS * NS_PER_MS) {
        w->armed = inotify_add_watch(w->events, w->wal_path, IN_MODIFY | IN_ONESHOT) >= 0;
        w->changed_ns = now_ns;
    }
    bool quiet = w->armed && now_ns - w->changed_ns >= SPELL_MS * NS_PER_MS;
    struct pollfd sources[] = {{w->events, POLLIN, 0}, {w->cancellation, POLLIN, 0}};
    poll(sources, COUNT_OF(sources), quiet ? longest_ms : POLL_MS);
    char events[256];
    if (sources[0].revents && read(w->events, events, sizeof events) > 0) {
        w->armed = false;
        w->changed_ns = clock_monotonic_ns();
    }
}

void outbox_watch_pause(outbox_watch *w, int duration_ms) {
    poll(&(struct pollfd){w->cancellation, POLLIN, 0}, 1, duration_ms);
}

void outbox_watch_cancel(outbox_watch *w) {
    eventfd_write(w->cancellation, 1);
}
