#include "broker/feed.h"

#include "broker/queue.h"
#include "broker/route.h"
#include "broker/scan.h"
#include "broker/view.h"

#include <assert.h>

feed *feed_open(broker *b, const char *queue, void (*done)(void *user, uint64_t token, feed_result),
                void *user) {
    feed *f = NEW(feed);
    *f = (feed){.broker = b, .done = done, .user = user};
    arc4random_buf(&f->lender, sizeof f->lender);
    broker_lock(b);
    f->queue = queue_ensure(b, bytes_of(queue));
    assert(!f->queue->feed);
    f->queue->feed = f;
    broker_unlock(b);
    return f;
}

void feed_report_attempts(feed *f, void (*spent)(void *user, uint64_t token, unsigned attempts)) {
    f->spent = spent;
}

void feed_lend(feed *f, message **messages, size_t count) {
    for (size_t i = 0; i < count; i++) {
        bytes source = message_field(messages[i], FIELD_SOURCE);
        assert(source.len == sizeof(feed_source));
        memcpy((char *)source.ptr + offsetof(feed_source, lender), &f->lender, sizeof f->lender);
    }
    broker_lock(f->broker);
    for (size_t i = 0; i < count; i++)
        route_to(f->queue, messages[i]);
    broker_unlock(f->broker);
}

void feed_recall(feed *f) {
    // Between the steps, a consumer could take a message whose predecessor has just been let go.
    broker_lock(f->broker);
    f->queue->holdups++;
    broker_unlock(f->broker);
    scan s = {queue_name(f->queue), SCAN_RECALL, .limit = SIZE_MAX};
    fault stalled; // what a failed commit leaves is found by the next call
    while (scan_step(f->broker, &s, &stalled) && !s.finished) {
    }
    broker_lock(f->broker);
    f->queue->holdups--;
    view_wake(f->queue);
    broker_unlock(f->broker);
}

size_t feed_set_aside(feed *f) {
    broker_lock(f->broker);
    size_t count = (size_t)f->queue->saved.retrying;
    for (const view *v = f->queue->views; v && count; v = v->sibling)
        count += v->parked;
    broker_unlock(f->broker);
    return count;
}

void feed_close(feed *f) {
    broker_lock(f->broker);
    f->queue->feed = NULL;
    broker_unlock(f->broker);
    free(f);
}
